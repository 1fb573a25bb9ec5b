"""Writes a mapped checkpoint as GGUF, one tensor at a time.

Only an exported file holds a vocabulary: a repacked model keeps its own tokenizer.json.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from loadstone.formats.checkpoint import Checkpoint
from loadstone.formats.gguf_blocks import block_kind, to_blocks
from loadstone.formats.gguf_types import SUMMARY_KEY, OutsideF16Error, Storage, check_f16_holds, size_of, summarize
from loadstone.formats.mapping.rules import GgufMapping, Metadata, TensorRule, UnmappableError, rotary_row_order
from loadstone.formats.packed.reading import read_codes, read_grid
from loadstone.formats.weights import WeightReader
from loadstone.tasks import Report

# Part of each cached file's name. Raise it whenever the same source would be written differently.
REPACK_VERSION = 2
# NumPy knows the last name once `WeightReader` has been given such a tensor.
_NUMPY_TYPES = {Kind.F32: "float32", Kind.F16: "float16", Kind.BF16: "bfloat16"}
_VALUES_AT_ONCE = 2**20


@dataclass(frozen=True)
class Repack:
    checkpoint: Checkpoint
    mapping: GgufMapping
    storage: Storage
    add_vocabulary: Callable[[gguf.GGUFWriter], None] | None = None

    @property
    def sizes(self) -> dict[str, int]:
        """Each tensor's bytes, as far as the headers tell."""
        return {
            rule.target: size_of(
                rule.shape, self.storage.likely_kind(self.checkpoint, rule.source, rule.target, rule.shape)
            )
            for rule in self.mapping.rules
        }

    def write(self, target: Path, report: Report) -> None:
        reader = WeightReader(self.checkpoint.tensors)
        for name in self.mapping.must_be_zero:
            if reader.read(name).any():
                raise UnmappableError(f"{name} is not zero, and its config.json has no place for it")
        try:
            self._write(reader, target, self.storage, report)
        except OutsideF16Error:
            self._write(reader, target, replace(self.storage, prefer_bf16=True), report)

    def _write(self, reader: WeightReader, target: Path, storage: Storage, report: Report) -> None:
        mapping, packed = self.mapping, self.checkpoint.packed
        kinds = {}
        for rule in mapping.rules:
            if rule.source in packed:
                kinds[rule] = block_kind(read_grid(packed[rule.source], reader))
            else:
                kind = storage.float_kind(rule.target, rule.shape, self.checkpoint.tensors[rule.source].dtype)
                kinds[rule] = kind, kind in _NUMPY_TYPES
        writer = gguf.GGUFWriter(target, mapping.architecture)
        if self.add_vocabulary:
            self.add_vocabulary(writer)
        else:
            writer.add_tokenizer_model("none")
        matrices = {rule.target: found for rule, found in kinds.items() if len(rule.shape) == 2}
        writer.add_string(SUMMARY_KEY, summarize(matrices, bool(storage.bits)))
        add_metadata(writer, mapping.metadata)
        for rule, (kind, _) in kinds.items():
            writer.add_tensor_info(rule.target, rule.shape, np.dtype(np.float32), size_of(rule.shape, kind), kind)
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
            check_f16_holds(_peak(values))
        if rule.plus_one:
            values = values.astype(np.float32) + 1
        return _by_rows(rule, kind, lambda rows: values[rows].astype(_NUMPY_TYPES[kind]))


def add_metadata(writer: gguf.GGUFWriter, metadata: Metadata) -> None:
    for key, value in metadata.items():
        add: Any = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}[type(value)]
        add(f"{writer.arch}.{key}", value)


def _by_rows(rule: TensorRule, kind: Kind, convert: Callable[[NDArray[np.intp]], NDArray[Any]]) -> NDArray[np.uint8]:
    """A few rows at a time, so that what a conversion needs beside its result stays small."""
    count, step = rule.shape[0], max(1, _VALUES_AT_ONCE // math.prod(rule.shape[1:]))
    order = rotary_row_order(count, rule.rotary_heads) if rule.rotary_heads else np.arange(count)
    result = np.empty((count, size_of(rule.shape, kind) // count), np.uint8)
    for start in range(0, count, step):
        rows = order[start : start + step]
        result[start : start + step] = np.ascontiguousarray(convert(rows)).view(np.uint8).reshape(len(rows), -1)
    return result


def _peak(values: NDArray[Any]) -> float:
    # Without their signs, bfloat16 values are ordered as their bits are.
    return float((values.view(np.uint16) & 0x7FFF).max().view(values.dtype))
