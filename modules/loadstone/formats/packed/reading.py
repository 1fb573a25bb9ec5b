"""Reads each stored layout into the neutral form."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadstone.errors import BadFileError
from loadstone.formats.packed.bits import Codes, pack, unpack
from loadstone.formats.packed.layer import Floats, Grid, Layout, PackedLayer
from loadstone.formats.weights import WeightReader

GEMM_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of a word's eight outputs sits
_OFFSET_ROUNDING = 0.07  # of one step: the most that bfloat16 moves the product of a scale and a zero point


def read_codes(layer: PackedLayer, reader: WeightReader) -> Codes:
    """[outputs, inputs]"""
    words = reader.read(f"{layer.path}.{layer.layout.suffixes[0]}")
    match layer.layout:
        case Layout.GPTQ | Layout.OLDEST_GPTQ:
            return unpack(words.T, layer.bits)
        case Layout.GEMM:
            return _from_gemm(words)
        case Layout.GEMV_FAST:
            # Stored as: 4 rows, 64 inputs, row, 32 inputs, input within 8, 8 inputs.
            tiles = unpack(words, 4).reshape(len(words), -1, 4, 2, 8, 4)
            return tiles.transpose(0, 2, 1, 3, 5, 4).reshape(layer.outputs, layer.inputs)
        case Layout.GEMV | Layout.COMPRESSED:
            return unpack(words, layer.bits)[:, : layer.inputs]


def read_grid(layer: PackedLayer, reader: WeightReader) -> Grid:
    stored = {
        suffix: reader.read(f"{layer.path}.{suffix}")
        for suffix in layer.layout.suffixes[1:]
        if f"{layer.path}.{suffix}" in reader.tensors
    }

    def damaged(why: str) -> BadFileError:
        file = reader.tensors[f"{layer.path}.{layer.layout.suffixes[0]}"].path.name
        return BadFileError(f"{layer.path} in {file} is damaged: {why}. Download the model again.")

    scales, zeros = _scales_and_zeros(layer, stored)
    if not (np.isfinite(scales).all() and np.isfinite(zeros).all()):
        raise damaged("its scales are not all numbers")
    size = layer.group_size
    if not size:  # these layouts pad their groups with zeros
        count = 1 + int(np.flatnonzero(scales.any(axis=0)).max(initial=0))
        scales, zeros, size = scales[:, :count], zeros[:, :count], layer.inputs // count
        if layer.inputs % count:
            raise damaged(f"its {layer.inputs} inputs do not divide into {count} groups")
    groups = stored.get("g_idx", stored.get("weight_g_idx"))
    if groups is None or (groups == -1).all():  # compressed-tensors fills an unused index with -1
        groups = np.arange(layer.inputs) // size
    if groups.min() < 0 or groups.max() >= scales.shape[1]:
        raise damaged("its g_idx names groups that it does not have")
    return Grid(layer.bits, np.ascontiguousarray(scales), np.ascontiguousarray(zeros), groups.astype(np.int32))


def _scales_and_zeros(layer: PackedLayer, stored: dict[str, NDArray[Any]]) -> tuple[Floats, Floats]:
    scales = stored["weight_scale" if layer.layout is Layout.COMPRESSED else "scales"].astype(np.float32)
    zeros: NDArray[Any]
    match layer.layout:
        case Layout.GPTQ:
            scales, zeros = scales.T, _gptq_zeros(layer, stored["qzeros"]).T
        case Layout.OLDEST_GPTQ:
            scales = scales.reshape(-1, 1)
            zeros = _from_offsets(stored["zeros"].reshape(-1, 1), scales)
        case Layout.GEMM:
            scales, zeros = scales.T, _from_gemm(stored["qzeros"])
        case Layout.GEMV:
            zeros = unpack(stored["qzeros"], 4)
        case Layout.GEMV_FAST:
            offsets = stored["scaled_zeros" if "scaled_zeros" in stored else "qzeros"]
            scales, zeros = scales.T, _from_offsets(-offsets.T, scales.T)
        case Layout.COMPRESSED:
            points = stored.get("weight_zero_point", np.zeros(scales.shape, np.int8))
            if points.dtype == np.int32:
                zeros = unpack(points.T, layer.bits).T[: layer.outputs]
            else:
                zeros = points.astype(np.float32) + (1 << (layer.bits - 1))
    return scales, zeros.astype(np.float32)


def _gptq_zeros(layer: PackedLayer, words: NDArray[Any]) -> Codes:
    if layer.zeros_less_one == "word" and layer.bits != 3:
        return unpack(words + pack(np.ones((1, 32 // layer.bits), np.uint8), layer.bits), layer.bits)
    zeros = unpack(words, layer.bits)
    return (zeros + np.uint8(1)) & np.uint8((1 << layer.bits) - 1) if layer.zeros_less_one else zeros


def _from_gemm(words: NDArray[Any]) -> Codes:
    codes = unpack(words, 4).reshape(len(words), -1, 8)[..., list(GEMM_NIBBLES)]
    return np.ascontiguousarray(codes.reshape(len(words), -1).T)


def _from_offsets(products: NDArray[Any], scales: Floats) -> Floats:
    """Zero points from their stored products with the scales. Whole ones get their rounding undone."""
    zeros = np.divide(products.astype(np.float32), scales, out=np.zeros(scales.shape, np.float32), where=scales != 0)
    whole: Floats = zeros.round()
    return whole if np.abs(zeros - whole).max() <= _OFFSET_ROUNDING else zeros
