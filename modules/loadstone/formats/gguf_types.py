"""Which of GGUF's types a converted tensor is stored in, and how that is told to the user."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from loadstone.formats.checkpoint import Checkpoint
from loadstone.formats.gguf_blocks import BLOCK
from loadstone.formats.scaled_floats import FP8_TYPES

SUMMARY_KEY = "loadstone.summary"  # says what was kept and what was rounded, for the route
_TABLES = ("token_embd.weight", "per_layer_token_embd.weight", "output.weight")
# F16 holds a bfloat16 exactly from 2^-17 to 65504, and to within 3e-8 below that. A matrix whose largest value is
# under this bound would lose digits that matter.
_SMALLEST_F16_PEAK = 2.0**-10


class OutsideF16Error(Exception):
    pass


@dataclass(frozen=True)
class Storage:
    prefer_bf16: bool = False
    small_tables: bool = False  # store the embeddings and the output head as Q8_0
    bits: int = 0  # round the blocks' float matrices to Q8_0 or Q4_0

    def float_kind(self, target: str, shape: Sequence[int], dtype: str) -> Kind:
        if len(shape) < 2:  # ggml adds and multiplies vectors in F32 only
            return Kind.F32
        if self.small_tables and target in _TABLES and shape[-1] % BLOCK == 0:
            return Kind.Q8_0
        if self.bits and target.startswith("blk.") and shape[-1] % BLOCK == 0:
            return Kind.Q8_0 if self.bits == 8 else Kind.Q4_0
        return {"float16": Kind.F16, "bfloat16": Kind.BF16 if self.prefer_bf16 else Kind.F16}.get(dtype, Kind.F32)

    def likely_kind(self, checkpoint: Checkpoint, source: str, target: str, shape: Sequence[int]) -> Kind:
        """As far as the headers tell."""
        if layer := checkpoint.packed.get(source):
            if layer.bits == 8 or checkpoint.act_order or layer.group_size % BLOCK:
                return Kind.Q8_0
            return Kind.Q4_0 if checkpoint.symmetric or layer.bits < 4 else Kind.Q4_1
        if source not in checkpoint.tensors:
            return Kind.MXFP4
        dtype = checkpoint.tensors[source].dtype
        return Kind.Q8_0 if dtype in FP8_TYPES else self.float_kind(target, shape, dtype)


def size_of(shape: Sequence[int], kind: Kind) -> int:
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    return math.prod(shape) // block * block_bytes


def check_f16_holds(peak: float) -> None:
    if not (peak == 0 or _SMALLEST_F16_PEAK <= peak <= float(np.finfo(np.float16).max)):
        raise OutsideF16Error


def summarize(matrices: Mapping[str, tuple[Kind, bool]], asked_to_round: bool) -> str:
    """`matrices` has each one's type, and whether that keeps its weights or codes."""
    layers = {found for name, found in matrices.items() if name.startswith("blk.")}
    names = " and ".join(sorted({kind.name for kind, _ in layers}))
    if asked_to_round:
        how = "and rounded"
    elif not all(kept for _, kept in layers):
        how = "and rounded again, as its own format fits no GGUF block"
    elif any(kind == Kind.Q4_1 for kind, _ in layers):
        how = "with the same codes (offsets rounded to fp16)"
    else:
        how = "with the same weights"
    small = any(matrices.get(name) == (Kind.Q8_0, False) for name in _TABLES)
    return f"repacked to {names} {how}" + (", embeddings and head rounded to Q8_0" if small else "")
