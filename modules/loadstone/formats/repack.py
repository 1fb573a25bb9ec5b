"""Writes a mapped checkpoint as GGUF, one tensor at a time.

The file holds no vocabulary: a repacked model keeps its own tokenizer.json.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter
from numpy.typing import NDArray

from loadstone.formats.gguf_mapping import GgufMapping, TensorRule
from loadstone.formats.tensors import TensorInfo
from loadstone.formats.weights import WeightReader
from loadstone.tasks import Report

# Part of each cached file's name. Raise it whenever the same source would be written differently.
REPACK_VERSION = 1

_F32, _F16, _BF16 = GGMLQuantizationType.F32, GGMLQuantizationType.F16, GGMLQuantizationType.BF16
# NumPy knows the last name once `WeightReader` has read such a tensor.
_NUMPY_TYPES = {_F32: "float32", _F16: "float16", _BF16: "bfloat16"}
# F16 holds a bfloat16 exactly from 2^-17 to 65504, and to within 3e-8 below that. A matrix whose largest value is
# under this bound would lose digits that matter.
_SMALLEST_F16_PEAK = 2.0**-10


class _OutsideF16Error(Exception):
    pass


def repacked_size(mapping: GgufMapping, tensors: Mapping[str, TensorInfo]) -> int:
    return sum(_bytes(rule, _block_type(rule, tensors[rule.source], _F16)) for rule in mapping.rules)


def repack(
    mapping: GgufMapping, tensors: Mapping[str, TensorInfo], target: Path, prefer_bf16: bool, report: Report
) -> None:
    try:
        _write(mapping, tensors, target, _BF16 if prefer_bf16 else _F16, report)
    except _OutsideF16Error:
        _write(mapping, tensors, target, _BF16, report)


def _block_type(rule: TensorRule, source: TensorInfo, for_bf16: GGMLQuantizationType) -> GGMLQuantizationType:
    if len(rule.shape) == 1:  # ggml adds and multiplies vectors in F32 only
        return _F32
    return {"float32": _F32, "float16": _F16, "bfloat16": for_bf16}[source.dtype]


def _bytes(rule: TensorRule, kind: GGMLQuantizationType) -> int:
    return math.prod(rule.shape) * (4 if kind == _F32 else 2)


def _write(
    mapping: GgufMapping,
    tensors: Mapping[str, TensorInfo],
    target: Path,
    for_bf16: GGMLQuantizationType,
    report: Report,
) -> None:
    writer = GGUFWriter(target, mapping.architecture)
    writer.add_tokenizer_model("none")
    for key, value in mapping.metadata.items():
        add: Any = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}[type(value)]
        add(f"{mapping.architecture}.{key}", value)
    kinds = [_block_type(rule, tensors[rule.source], for_bf16) for rule in mapping.rules]
    for rule, kind in zip(mapping.rules, kinds, strict=True):
        writer.add_tensor_info(rule.target, rule.shape, np.dtype(np.float32), _bytes(rule, kind), kind)
    for name, values in mapping.computed.items():
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
    reader, done, total = WeightReader(tensors), 0, repacked_size(mapping, tensors)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for rule, kind in zip(mapping.rules, kinds, strict=True):
            report("Repacking for llama.cpp", done / total)
            writer.write_tensor_data(_convert(reader.read(rule.source), rule, kind))
            done += _bytes(rule, kind)
        for values in mapping.computed.values():
            writer.write_tensor_data(values)
    finally:
        writer.close()


def _convert(values: NDArray[Any], rule: TensorRule, kind: GGMLQuantizationType) -> NDArray[Any]:
    if kind == _F16 and values.dtype != np.float16:
        # Without their signs, bfloat16 values are ordered as their bits are.
        peak = float((values.view(np.uint16) & 0x7FFF).max().view(values.dtype))
        if not (peak == 0 or _SMALLEST_F16_PEAK <= peak <= float(np.finfo(np.float16).max)):
            raise _OutsideF16Error
    order = rule.row_order()
    return np.ascontiguousarray(values if order is None else values[order], dtype=_NUMPY_TYPES[kind])
