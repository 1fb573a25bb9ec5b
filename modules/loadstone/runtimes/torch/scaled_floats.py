"""Unpacks FP8 and MXFP4 weights to floats. transformers' kernels for them are fetched from the hub, and need a GPU."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from loadstone.errors import BadFileError
from loadstone.formats.checkpoint import Checkpoint
from loadstone.formats.scaled_floats import FP8_SCALES, FP8_TYPES

_VALUES_AT_ONCE = 2**24


class ScaledWeights:
    """Its names are those of `Checkpoint.shapes`. `read` gives a tensor as it is stored."""

    def __init__(self, checkpoint: Checkpoint, read: Callable[[str], torch.Tensor]) -> None:
        self._checkpoint, self._read, self.shapes = checkpoint, read, checkpoint.shapes

    def is_scaled(self, name: str) -> bool:
        info = self._checkpoint.tensors.get(name)
        return info is None or info.dtype in FP8_TYPES

    def rows(self, name: str, start: int, stop: int) -> torch.Tensor:
        """Counted over all but the last axis."""
        unpack = self._fp8_rows if name in self._checkpoint.tensors else self._mxfp4_rows
        return unpack(name, start, stop)

    def values(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        *leading, outputs, width = shape = self.shapes[name]
        result = torch.empty(count := math.prod(leading) * outputs, width, dtype=dtype)
        step = outputs if leading else max(1, _VALUES_AT_ONCE // width)
        for start in range(0, count, step):
            result[start : start + step] = self.rows(name, start, min(count, start + step))
        return result.view(shape)

    def _fp8_rows(self, name: str, start: int, stop: int) -> torch.Tensor:
        """A scale covers the whole matrix, a row or a block. Experts that share a tensor each have their own."""
        *leading, outputs, inputs = self.shapes[name]
        scales = self._scales(name, FP8_SCALES).float()
        scales = scales.view(*scales.shape, *[1] * (len(leading) + 2 - scales.ndim))
        scales = scales.expand(*leading, -1, -1).reshape(-1, *scales.shape[-2:])
        stated = _block_size(self._checkpoint.config["quantization_config"])
        height, width = map(_covered, (outputs, inputs), scales.shape[1:], stated)
        rows = torch.arange(start, stop)
        by_column = scales[rows // outputs, rows % outputs // height][:, torch.arange(inputs) // width]
        return self._read(name).flatten(0, -2)[start:stop].float() * by_column

    def _mxfp4_rows(self, name: str, start: int, stop: int) -> torch.Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        each = self.shapes[name][1]
        experts = slice(start // each, -(-stop // each))
        blocks, scales = self._read(f"{name}_blocks"), self._scales(name, ("_scales",))
        return convert_moe_packed_tensors(blocks[experts], scales[experts]).flatten(0, 1)[start % each :][
            : stop - start
        ]

    def _scales(self, name: str, suffixes: tuple[str, ...]) -> torch.Tensor:
        if (found := next((name + end for end in suffixes if name + end in self._checkpoint.tensors), None)) is None:
            raise BadFileError(f"{self._checkpoint.lacks([name + suffixes[0]])} Download the model again.")
        return self._read(found)


class DeferredScaled:
    """Stands for a weight in a state dict, as `Deferred` does."""

    def __init__(self, weights: ScaledWeights, name: str, dtype: torch.dtype) -> None:
        self._weights, self._name, self._dtype = weights, name, dtype

    def is_floating_point(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._weights.values(self._name, self._dtype)[index]


def _covered(size: int, scales: int, stated: int) -> int:
    """How many rows or columns share a scale. The last block may be short, so the shapes alone do not always tell."""
    return stated if stated and -(-size // stated) == scales else -(-size // scales)


def _block_size(quantization: Mapping[str, Any]) -> list[int]:
    groups = quantization.get("config_groups")
    stated = [quantization.get("weight_block_size")]
    stated += [group["weights"].get("block_structure") for group in groups.values()] if isinstance(groups, dict) else []
    return next((size for size in stated if isinstance(size, list)), [0, 0])
