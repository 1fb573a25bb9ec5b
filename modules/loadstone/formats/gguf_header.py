"""Reads a GGUF file's header.

The `gguf` package's reader takes seconds over a vocabulary and trusts the sizes that it finds. This one skips
arrays, and checks every size against the file's length.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from loadstone.errors import BadFileError
from loadstone.formats.signatures import first_bytes, truncated, wrong_kind
from loadstone.units import MIB

GGUF_MAGIC = b"GGUF"
_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")
_SCALARS = {kind: struct.Struct("<" + code) for kind, code in enumerate("BbHhIif?  Qqd") if code != " "}
_STRING, _ARRAY = 8, 9
_LONGEST_KEPT_ARRAY = 1024  # values for each layer are kept; vocabularies are not
_LONGEST_STRING = 64 * MIB
_MOST_ENTRIES = 1_000_000
_MOST_DIMENSIONS = 8


@dataclass(frozen=True)
class SkippedArray:
    length: int


@dataclass(frozen=True)
class GgufTensor:
    shape: tuple[int, ...]
    kind: str
    offset: int  # from the start of the data
    size: int


@dataclass(frozen=True)
class GgufHeader:
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]
    data_start: int


def read_gguf_header(path: Path) -> GgufHeader:
    if first_bytes(path, 4) != GGUF_MAGIC:
        raise wrong_kind(path, "GGUF")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return _Parser(path, data).header()


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._position = path, data, len(GGUF_MAGIC)

    def header(self) -> GgufHeader:
        version = self._number(_U32)
        if version not in (2, 3):
            raise BadFileError(
                f"{self._path.name} is GGUF version {version}; llama.cpp reads versions 2 and 3, little-endian. "
                "Download a current copy."
            )
        tensor_count, key_count = self._number(_U64), self._number(_U64)
        if max(tensor_count, key_count) > _MOST_ENTRIES:
            raise self._damaged(f"it claims {max(tensor_count, key_count):,} entries")
        metadata = {self._string(): self._value(self._number(_U32)) for _ in range(key_count)}
        tensors, data_bytes = {}, 0
        for _ in range(tensor_count):
            name = self._string()
            tensors[name], end = self._tensor()
            data_bytes = max(data_bytes, end)
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment <= 0:
            raise self._damaged("its alignment is not a positive number")
        data_start = self._position + -self._position % alignment
        if tensors:
            self._advance(data_start - self._position + data_bytes)
        return GgufHeader(metadata, tensors, data_start)

    def _tensor(self) -> tuple[GgufTensor, int]:
        rank = self._number(_U32)
        if rank > _MOST_DIMENSIONS:
            raise self._damaged(f"a tensor has {rank} dimensions")
        shape = tuple(reversed([self._number(_U64) for _ in range(rank)]))
        number, offset = self._number(_U32), self._number(_U64)
        if number not in GGML_QUANT_SIZES:  # llama.cpp may know types that the gguf package does not yet
            return GgufTensor(shape, f"type {number}", offset, math.prod(shape) // 2), offset
        block, block_bytes = GGML_QUANT_SIZES[number]
        end = offset + math.prod(shape) // block * block_bytes
        return GgufTensor(shape, GGMLQuantizationType(number).name, offset, end - offset), end

    def _value(self, kind: int) -> Any:
        if kind in _SCALARS:
            return self._number(_SCALARS[kind])
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            raise self._damaged(f"it has a value of unknown type {kind}")
        element, length = self._number(_U32), self._number(_U64)
        if element not in _SCALARS and element != _STRING:
            raise self._damaged(f"it has an array of type {element}")
        if length <= _LONGEST_KEPT_ARRAY:
            return [self._value(element) for _ in range(length)]
        if element in _SCALARS:
            self._advance(length * _SCALARS[element].size)
        else:
            self._skip_strings(length)
        return SkippedArray(length)

    def _skip_strings(self, count: int) -> None:
        """A vocabulary has up to half a million, so the bounds are checked once, at the end."""
        if self._position + 8 * count > len(self._data):
            raise truncated(self._path, self._position + 8 * count)
        data, end, length_at = self._data, self._position, _U64.unpack_from
        try:
            for _ in range(count):
                end += 8 + length_at(data, end)[0]
        except (struct.error, OverflowError):
            end += 8
        self._advance(end - self._position)

    def _string(self) -> str:
        length = self._number(_U64)
        start = self._advance(length)
        if length > _LONGEST_STRING:
            raise self._damaged(f"it has a text of {length:,} bytes")
        return self._data[start : self._position].decode(errors="replace")

    def _number(self, layout: struct.Struct) -> Any:
        return layout.unpack_from(self._data, self._advance(layout.size))[0]

    def _advance(self, count: int) -> int:
        start = self._position
        self._position += count
        if self._position > len(self._data):
            raise truncated(self._path, self._position)
        return start

    def _damaged(self, why: str) -> BadFileError:
        return BadFileError(f"{self._path.name} is damaged: {why}. Download it again.")
