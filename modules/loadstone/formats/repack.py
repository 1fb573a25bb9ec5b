"""Writes a mapped checkpoint as GGUF, one tensor at a time.

Only an exported file holds a vocabulary: a repacked model keeps its own tokenizer.json.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from loadstone.formats.checkpoint import Checkpoint
from loadstone.formats.gguf_blocks import BLOCK, block_kind, to_blocks
from loadstone.formats.mapping.rules import GgufMapping, Metadata, TensorRule, UnmappableError, rotary_row_order
from loadstone.formats.packed.reading import read_codes, read_grid
from loadstone.formats.weights import WeightReader
from loadstone.tasks import Report

# Part of each cached file's name. Raise it whenever the same source would be written differently.
REPACK_VERSION = 2
SUMMARY_KEY = "loadstone.summary"  # says what was kept and what was rounded, for the route
# NumPy knows the last name once `WeightReader` has been given such a tensor.
_NUMPY_TYPES = {Kind.F32: "float32", Kind.F16: "float16", Kind.BF16: "bfloat16"}
# F16 holds a bfloat16 exactly from 2^-17 to 65504, and to within 3e-8 below that. A matrix whose largest value is
# under this bound would lose digits that matter.
_SMALLEST_F16_PEAK = 2.0**-10
_VALUES_AT_ONCE = 2**20
_TABLES = ("token_embd.weight", "output.weight")


class _OutsideF16Error(Exception):
    pass


@dataclass(frozen=True)
class Repack:
    checkpoint: Checkpoint
    mapping: GgufMapping
    prefer_bf16: bool
    small_tables: bool  # store the embeddings and the output head as Q8_0
    bits: int = 0  # round the blocks' float matrices to Q8_0 or Q4_0
    add_vocabulary: Callable[[gguf.GGUFWriter], None] | None = None

    @property
    def sizes(self) -> dict[str, int]:
        """Each tensor's bytes, as far as the headers tell."""
        return {rule.target: _bytes(rule, self._likely_kind(rule)) for rule in self.mapping.rules}

    def write(self, target: Path, report: Report) -> None:
        reader = WeightReader(self.checkpoint.tensors)
        for name in self.mapping.must_be_zero:
            if reader.read(name).any():
                raise UnmappableError(f"{name} is not zero, and its config.json has no place for it")
        try:
            self._write(reader, target, Kind.BF16 if self.prefer_bf16 else Kind.F16, report)
        except _OutsideF16Error:
            self._write(reader, target, Kind.BF16, report)

    def _likely_kind(self, rule: TensorRule) -> Kind:
        if (layer := self.checkpoint.packed.get(rule.source)) is None:
            return self._float_kind(rule, Kind.F16)
        if layer.bits == 8 or self.checkpoint.act_order or layer.group_size % BLOCK:
            return Kind.Q8_0
        return Kind.Q4_0 if self.checkpoint.symmetric or layer.bits < 4 else Kind.Q4_1

    def _float_kind(self, rule: TensorRule, for_bf16: Kind) -> Kind:
        if len(rule.shape) == 1:  # ggml adds and multiplies vectors in F32 only
            return Kind.F32
        if self.small_tables and rule.target in _TABLES and rule.shape[1] % BLOCK == 0:
            return Kind.Q8_0
        if self.bits and rule.target.startswith("blk.") and rule.shape[1] % BLOCK == 0:
            return Kind.Q8_0 if self.bits == 8 else Kind.Q4_0
        return {"float32": Kind.F32, "float16": Kind.F16, "bfloat16": for_bf16}[
            self.checkpoint.tensors[rule.source].dtype
        ]

    def _write(self, reader: WeightReader, target: Path, for_bf16: Kind, report: Report) -> None:
        mapping, packed = self.mapping, self.checkpoint.packed
        kinds = {
            rule: block_kind(read_grid(packed[rule.source], reader))
            if rule.source in packed
            else (self._float_kind(rule, for_bf16), True)
            for rule in mapping.rules
        }
        writer = gguf.GGUFWriter(target, mapping.architecture)
        if self.add_vocabulary:
            self.add_vocabulary(writer)
        else:
            writer.add_tokenizer_model("none")
        writer.add_string(SUMMARY_KEY, self._summary(kinds))
        add_metadata(writer, mapping.metadata)
        for rule, (kind, _) in kinds.items():
            writer.add_tensor_info(rule.target, rule.shape, np.dtype(np.float32), _bytes(rule, kind), kind)
        for name, values in mapping.computed.items():
            writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
        done, total = 0, sum(math.prod(rule.shape) for rule in kinds)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for rule, (kind, keeps_codes) in kinds.items():
                report("Repacking for llama.cpp", done / total)
                writer.write_tensor_data(self._convert(reader, rule, kind, keeps_codes))
                done += math.prod(rule.shape)
            for values in mapping.computed.values():
                writer.write_tensor_data(values)
        finally:
            writer.close()

    def _convert(self, reader: WeightReader, rule: TensorRule, kind: Kind, keeps_codes: bool) -> NDArray[np.uint8]:
        if layer := self.checkpoint.packed.get(rule.source):
            codes, grid = read_codes(layer, reader), read_grid(layer, reader)
            return _by_rows(rule, kind, lambda rows: to_blocks(codes[rows], grid.rows(rows), kind, keeps_codes))
        values = reader.read(rule.source).T if rule.transposed else reader.read(rule.source)
        if kind in (Kind.Q8_0, Kind.Q4_0):
            return _by_rows(rule, kind, lambda rows: gguf.quantize(values[rows].astype(np.float32), kind))
        if kind == Kind.F16 and values.dtype != np.float16:
            _check_f16_holds(values)
        if rule.plus_one:
            values = values.astype(np.float32) + 1
        return _by_rows(rule, kind, lambda rows: values[rows].astype(_NUMPY_TYPES[kind]))

    def _summary(self, kinds: dict[TensorRule, tuple[Kind, bool]]) -> str:
        layers = {found for rule, found in kinds.items() if len(rule.shape) == 2 and rule.target.startswith("blk.")}
        names = " and ".join(sorted({kind.name for kind, _ in layers}))
        if self.bits:
            how = "and rounded"
        elif not all(kept for _, kept in layers):
            how = "and rounded again, as its groups or zero points fit no GGUF block"
        elif any(kind == Kind.Q4_1 for kind, _ in layers):
            how = "with the same codes (offsets rounded to fp16)"
        else:
            how = "with the same weights"
        packed = self.checkpoint.packed
        small = any(r.target in _TABLES and r.source not in packed and k == Kind.Q8_0 for r, (k, _) in kinds.items())
        return f"repacked to {names} {how}" + (", embeddings and head rounded to Q8_0" if small else "")


def add_metadata(writer: gguf.GGUFWriter, metadata: Metadata) -> None:
    for key, value in metadata.items():
        add: Any = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}[type(value)]
        add(f"{writer.arch}.{key}", value)


def _bytes(rule: TensorRule, kind: Kind) -> int:
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    return math.prod(rule.shape) // block * block_bytes


def _by_rows(rule: TensorRule, kind: Kind, convert: Callable[[NDArray[np.intp]], NDArray[Any]]) -> NDArray[np.uint8]:
    """A few rows at a time, so that what a conversion needs beside its result stays small."""
    count, step = rule.shape[0], max(1, _VALUES_AT_ONCE // math.prod(rule.shape[1:]))
    order = rotary_row_order(count, rule.rotary_heads) if rule.rotary_heads else np.arange(count)
    result = np.empty((count, _bytes(rule, kind) // count), np.uint8)
    for start in range(0, count, step):
        rows = order[start : start + step]
        result[start : start + step] = np.ascontiguousarray(convert(rows)).view(np.uint8).reshape(len(rows), -1)
    return result


def _check_f16_holds(values: NDArray[Any]) -> None:
    # Without their signs, bfloat16 values are ordered as their bits are.
    peak = float((values.view(np.uint16) & 0x7FFF).max().view(values.dtype))
    if not (peak == 0 or _SMALLEST_F16_PEAK <= peak <= float(np.finfo(np.float16).max)):
        raise _OutsideF16Error
