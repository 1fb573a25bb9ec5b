"""Writes the two layouts that GPTQModel's kernels take: GPTQ with true zero points, and AWQ's GEMM."""

import json
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadstone.formats.packed.bits import Codes, pack
from loadstone.formats.packed.layer import Grid, Layout, PackedLayer
from loadstone.formats.packed.reading import GEMM_NIBBLES, read_codes
from loadstone.formats.weights import WeightReader
from loadstone.tasks import Report


def is_standard(layer: PackedLayer) -> bool:
    """Whether its codes are stored as the kernels want them. Its grid is small, and is converted at each load."""
    return layer.layout in (Layout.GPTQ, Layout.OLDEST_GPTQ, Layout.GEMM)


def fills_whole_words(layer: PackedLayer) -> bool:
    return layer.inputs * layer.bits % 32 == layer.outputs * layer.bits % 32 == 0


def standard_codes(layer: PackedLayer, codes: Codes) -> NDArray[np.int32]:
    return _to_gemm(codes) if layer.layout.method == "awq" else np.ascontiguousarray(pack(codes, layer.bits).T)


def standard_grid(layer: PackedLayer, grid: Grid) -> dict[str, NDArray[Any]]:
    zeros, scales = grid.zeros.astype(np.uint8), np.ascontiguousarray(grid.scales.T)
    if layer.layout.method == "awq":
        return {"qzeros": _to_gemm(zeros), "scales": scales}
    return {"qzeros": pack(zeros.T, layer.bits), "scales": scales, "g_idx": grid.groups}


def rewritten_size(layers: Iterable[PackedLayer]) -> int:
    return sum(layer.outputs * layer.inputs * layer.bits // 8 for layer in layers)


def rewrite_codes(layers: list[PackedLayer], reader: WeightReader, target: Path, report: Report) -> None:
    """Writes safetensors, with each `qweight` as `PATH.standard`. That library would hold them all in memory."""
    header, offset = {}, 0
    for layer in layers:
        awq, end = layer.layout.method == "awq", offset + rewritten_size([layer])
        shape = [layer.inputs, layer.outputs // 8] if awq else [layer.inputs * layer.bits // 32, layer.outputs]
        header[f"{layer.path}.standard"], offset = {"dtype": "I32", "shape": shape, "data_offsets": [offset, end]}, end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with target.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for done, layer in enumerate(layers):
            report("Rewriting it in the standard layout", done / len(layers))
            file.write(standard_codes(layer, read_codes(layer, reader)).data)


def _to_gemm(codes: Codes) -> NDArray[np.int32]:
    by_input = codes.T.reshape(codes.shape[1], -1, 8)[..., np.argsort(GEMM_NIBBLES)]
    return pack(by_input.reshape(codes.shape[1], -1), 4)
