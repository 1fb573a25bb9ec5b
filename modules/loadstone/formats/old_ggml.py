"""The Llama files that llama.cpp read before GGUF (ggml, ggmf and ggjt), and their conversion."""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from loadstone.errors import BadFileError
from loadstone.formats.mapping.rules import Metadata
from loadstone.formats.repack import add_metadata
from loadstone.formats.signatures import truncated
from loadstone.tasks import Report

_VERSIONS = {b"lmgg": ("ggml", (0,)), b"fmgg": ("ggmf", (1,)), b"tjgg": ("ggjt", (1, 2, 3))}
_ALIGNMENT = 32
_CURE = "Download a GGUF of the same model."


@dataclass(frozen=True)
class OldTensor:
    shape: tuple[int, ...]
    kind: Kind
    offset: int
    size: int


@dataclass(frozen=True)
class OldGgml:
    path: Path
    heads: int
    layers: int
    pieces: list[tuple[bytes, float]]
    tensors: dict[str, OldTensor]  # by their names in GGUF


def read_old_ggml(path: Path) -> OldGgml:
    """Raises, with the reason, for a file that cannot be converted."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return _Parser(path, data).parse()


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._position = path, data, 4

    def parse(self) -> OldGgml:
        family, versions = _VERSIONS[self._data[:4]]
        version = 0 if family == "ggml" else self._numbers("I")[0]
        if version not in versions:
            raise self._refusal(f"is {family} version {version}, which was never released. {_CURE}")
        size, width, _, heads, layers, rotated, _ = self._numbers("7I")
        if not (heads and 0 < layers < 1000 and 259 <= size <= 2**20 and width == heads * rotated):
            raise self._refusal(f"is an old GGML file of something other than Llama. {_CURE}")
        pieces = []
        for token in range(size):
            piece = self._bytes(self._numbers("I")[0])
            # The first format has no scores. SentencePiece numbers its pieces best first, so the rank will do.
            pieces.append((piece, float(-token) if family == "ggml" else self._numbers("f")[0]))
        names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers), {}
        while self._position < len(self._data):
            name, tensor = self._tensor(family, version)
            if (known := names.get_name(name, (".weight",))) is None:
                raise self._refusal(f"has a tensor that Llama does not: {name[:80]}. {_CURE}")
            tensors[known] = tensor
        if not tensors:
            raise self._refusal("has no tensors: it holds only a vocabulary. Download the model itself.")
        if len(tensors) != 9 * layers + 3:
            raise self._refusal(f"has {len(tensors)} of a Llama's {9 * layers + 3} tensors. Download it again.")
        if getattr(tensors.get("token_embd.weight"), "shape", None) != (size, width):
            raise self._refusal(f"is one part of a model that was split by columns. {_CURE}")
        return OldGgml(self._path, heads, layers, pieces, tensors)

    def _tensor(self, family: str, version: int) -> tuple[str, OldTensor]:
        rank, name_length, number = self._numbers("3I")
        if rank not in (1, 2):
            raise self._refusal(f"is damaged: a tensor has {rank} dimensions. Download it again.")
        shape, name = self._numbers(f"{rank}I")[::-1], self._bytes(name_length).decode(errors="replace")
        if number not in (Kind.F32, Kind.F16) and (version < 3 or number not in gguf.GGML_QUANT_SIZES):
            kind = Kind(number).name if number in gguf.GGML_QUANT_SIZES else f"type {number}"
            era = f"{family} {version}" if version else family
            raise self._refusal(
                f"is quantized ({kind}) in the {era} format of early 2023, whose blocks llama.cpp no longer reads. "
                f"Only F16, F32 and ggjt 3 files can be converted. {_CURE}"
            )
        if family == "ggjt":
            self._skip(-self._position % _ALIGNMENT)
        block, block_bytes = gguf.GGML_QUANT_SIZES[Kind(number)]
        size = math.prod(shape) // block * block_bytes
        return name, OldTensor(shape, Kind(number), self._skip(size), size)

    def _numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack("<" + layout, self._bytes(struct.calcsize("<" + layout)))

    def _bytes(self, count: int) -> bytes:
        return self._data[self._skip(count) : self._position]

    def _skip(self, count: int) -> int:
        self._position += count
        if self._position > len(self._data):
            raise truncated(self._path, self._position)
        return self._position - count

    def _refusal(self, what: str) -> BadFileError:
        return BadFileError(f"{self._path.name} {what}")


def convert_old_ggml(path: Path, unstated: Metadata, target: Path, report: Report) -> None:
    """`unstated` holds what these formats have no place for."""
    old, writer = read_old_ggml(path), gguf.GGUFWriter(target, "llama")
    width = old.tensors["token_embd.weight"].shape[1]
    sizes: Metadata = {
        "embedding_length": width,
        "block_count": old.layers,
        "feed_forward_length": old.tensors["blk.0.ffn_up.weight"].shape[0],
        "attention.head_count": old.heads,
        "attention.head_count_kv": old.tensors["blk.0.attn_k.weight"].shape[0] * old.heads // width,
    }
    add_metadata(writer, sizes | unstated)
    _add_vocabulary(writer, old.pieces)
    for name, tensor in old.tensors.items():
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.size, tensor.kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for done, tensor in enumerate(old.tensors.values()):
            report("Converting it to GGUF", done / len(old.tensors))
            writer.write_tensor_data(np.fromfile(path, np.uint8, tensor.size, offset=tensor.offset))
    finally:
        writer.close()


def _add_vocabulary(writer: gguf.GGUFWriter, pieces: list[tuple[bytes, float]]) -> None:
    """The old files hold each token's bytes. GGUF wants SentencePiece's spellings, and Llama's come in a set order."""
    kinds = gguf.TokenType
    fixed = [(b"<unk>", kinds.UNKNOWN), (b"<s>", kinds.CONTROL), (b"</s>", kinds.CONTROL)]
    fixed += [(b"<0x%02X>" % byte, kinds.BYTE) for byte in range(256)]
    rest = [
        (piece.replace(b" ", "▁".encode()), kinds.NORMAL) if piece else (b"<unused%d>" % token, kinds.UNUSED)
        for token, (piece, _) in enumerate(pieces)
    ]
    tokens = fixed + rest[len(fixed) :]
    writer.add_tokenizer_model("llama")
    writer.add_token_list([spelling for spelling, _ in tokens])
    writer.add_token_types([int(kind) for _, kind in tokens])
    writer.add_token_scores([score for _, score in pieces])
