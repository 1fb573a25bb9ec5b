"""Writes a PEFT LoRA as the GGUF adapter of a given GGUF model. It needs only that file, and no PyTorch."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from loadstone.errors import LoadError
from loadstone.formats.gguf_header import read_gguf_header
from loadstone.formats.lora import LoraPair, misfit, read_lora
from loadstone.formats.mapping.rules import rotary_row_order
from loadstone.formats.text_part import is_beside_text
from loadstone.tasks import Report

# Those of which it is known how GGUF's tensors differ from transformers'.
_PERMUTED = ("llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid")  # rows of queries and keys
_DELTA_NETS = ("qwen35", "qwen35moe")
_AS_THEY_ARE = ("qwen2", "qwen3", "qwen3moe", "gemma2", "gemma3", "gemma4", "phi3", "gpt2", "gpt-oss", "lfm2", "olmo2")
_ARCHITECTURES = (*_PERMUTED, *_DELTA_NETS, *_AS_THEY_ARE, "glm4moe")
_EXPERT = re.compile(r"model\.layers\.(\d+)\.(?:\w+\.)?experts\.(?:(\d+)\.)?(\w+)")
_EXPERT_PARTS = {"w1": "gate", "w3": "up", "w2": "down"}
_GRANITE_MLP = re.compile(r"model\.layers\.(\d+)\.shared_mlp\.(in|out)put_linear")
# A file may hold two projections of the same input as one tensor.
_JOINED = {
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


class _Piece(NamedTuple):
    """A pair for some rows of one GGUF matrix."""

    tensor: str
    pair: LoraPair
    expert: int = 0
    first_row: int = 0


def write_lora_gguf(folder: Path, model_parts: list[Path], target: Path, _: Report) -> None:
    model, pieces = _Model(folder.name, model_parts), defaultdict[str, list[_Piece]](list)
    for module, pair in read_lora(folder).items():
        for piece in () if is_beside_text(module) else model.pieces(module, pair):
            pieces[piece.tensor].append(piece)
    writer = gguf.GGUFWriter(target, model.architecture)
    writer.add_type("adapter")
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0)  # no scaling: each pair holds its own
    for name, own in pieces.items():
        pair = _assembled(own, model.shapes[name])
        writer.add_tensor(f"{name}.weight.lora_a", pair.down)
        writer.add_tensor(f"{name}.weight.lora_b", pair.up)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _assembled(pieces: list[_Piece], shape: tuple[int, ...]) -> LoraPair:
    """Pieces of one matrix take ranks of their own. What no piece adapts stays zero."""
    *experts, outputs, inputs = shape
    used, starts = defaultdict[int, int](int), []
    for piece in pieces:
        starts.append(used[piece.expert])
        used[piece.expert] += len(piece.pair.down)
    count, rank = experts[0] if experts else 1, max(used.values())
    down, up = np.zeros((count, rank, inputs), np.float32), np.zeros((count, outputs, rank), np.float32)
    for (_, pair, expert, row), start in zip(pieces, starts, strict=True):
        ranks = slice(start, start + len(pair.down))
        down[expert, ranks], up[expert, row : row + len(pair.up), ranks] = pair.down, pair.up
    return LoraPair(down, up) if experts else LoraPair(down[0], up[0])


class _Model:
    def __init__(self, adapter: str, parts: list[Path]) -> None:
        headers = [read_gguf_header(part) for part in parts]
        self._adapter, self._metadata = adapter, headers[0].metadata
        self.architecture = str(self._metadata.get("general.architecture"))
        if self.architecture not in _ARCHITECTURES:
            raise LoadError(
                f"A PEFT LoRA cannot be converted for llama.cpp's {self.architecture} architecture. Use a GGUF of the "
                "LoRA, or a PyTorch loader such as bf16."
            )
        tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
        self.shapes = {name.removesuffix(".weight"): tensor.shape for name, tensor in tensors.items()}
        kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture)
        self._names = gguf.get_tensor_name_map(kind, self._number("block_count"))

    def pieces(self, module: str, pair: LoraPair) -> Iterator[_Piece]:
        for piece in self._named(re.sub(r".*\blayers\.", "model.layers.", module), pair):
            tensor, first_row, shape = self._place(piece.tensor)
            has_expert = shape and len(shape) == 3 and piece.expert < shape[0]
            if why := misfit(self._adapter, module, piece.pair, shape[1:] if shape and has_expert else shape):
                raise LoadError(why)
            yield _Piece(tensor, self._reordered(piece.tensor, piece.pair), piece.expert, first_row)

    def _named(self, module: str, pair: LoraPair) -> Iterator[_Piece]:
        if found := _EXPERT.fullmatch(module):
            part = _EXPERT_PARTS.get(found[3], found[3].removesuffix("_proj"))
            every = (
                enumerate(map(LoraPair, pair.down, pair.up)) if pair.down.ndim == 3 else [(int(found[2] or 0), pair)]
            )
            for expert, own in every:
                yield from self._split(f"blk.{found[1]}.ffn_{{}}_exps", part, own, expert)
        elif found := _GRANITE_MLP.fullmatch(module):
            suffix = "_shexp" if self._number("expert_count") else ""
            yield from self._split(f"blk.{found[1]}.ffn_{{}}{suffix}", "gate_up" if found[2] == "in" else "down", pair)
        else:
            yield _Piece(self._names.get_name(module) or "", pair)

    def _split(self, pattern: str, part: str, pair: LoraPair, expert: int = 0) -> Iterator[_Piece]:
        if part != "gate_up":
            yield _Piece(pattern.format(part), pair, expert)
            return
        halves = (pair.up[::2], pair.up[1::2]) if self.architecture == "gpt-oss" else np.array_split(pair.up, 2)
        for half, up in zip(("gate", "up"), halves, strict=True):
            yield _Piece(pattern.format(half), LoraPair(pair.down, up), expert)

    def _place(self, tensor: str) -> tuple[str, int, tuple[int, ...] | None]:
        """The tensor that holds it, its first row there, and its own shape."""
        block, _, kind = tensor.rpartition(".")
        for joined, halves in _JOINED.items():
            if kind in halves and (shape := self.shapes.get(f"{block}.{joined}")):
                second = self._number("ssm.inner_size") if joined == "attn_qkv_gate" else shape[-2] // 2
                first_row, own = (0, shape[-2] - second) if kind == halves[0] else (shape[-2] - second, second)
                return f"{block}.{joined}", first_row, (*shape[:-2], own, shape[-1])
        return tensor, 0, self.shapes.get(tensor)

    def _reordered(self, tensor: str, pair: LoraPair) -> LoraPair:
        kind, rows = tensor.rpartition(".")[2], len(pair.up)
        if self.architecture in _PERMUTED and kind in ("attn_q", "attn_k"):
            heads = self._number("attention.head_count")
            heads = heads if kind == "attn_q" else self._number("attention.head_count_kv") or heads
            return LoraPair(pair.down, pair.up[rotary_row_order(rows, heads)])
        if self.architecture in _DELTA_NETS and kind == "ssm_out":
            return LoraPair(pair.down[:, self._value_order(pair.down.shape[1])], pair.up)
        if self.architecture in _DELTA_NETS and kind in ("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta"):
            before = rows - self._number("ssm.inner_size") if kind == "attn_qkv" else 0
            return LoraPair(pair.down, pair.up[np.r_[:before, before + self._value_order(rows - before)]])
        return pair

    def _value_order(self, size: int) -> NDArray[np.intp]:
        """transformers keeps a key head's value heads together. llama.cpp takes the first of each, then the second."""
        key_heads, value_heads = self._number("ssm.group_count"), self._number("ssm.time_step_rank")
        return np.arange(size).reshape(key_heads, value_heads // key_heads, -1).swapaxes(0, 1).reshape(-1)

    def _number(self, key: str) -> int:
        value = self._metadata.get(f"{self.architecture}.{key}", 0)
        return int(max(value) if isinstance(value, list) else value)
