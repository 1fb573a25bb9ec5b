"""A checkpoint's weights, read as floats a few rows at a time, however they are stored."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial

import torch

from loadstone.formats.checkpoint import Checkpoint
from loadstone.formats.extents import locate
from loadstone.formats.packed.bits import Codes
from loadstone.formats.packed.layer import Grid
from loadstone.formats.packed.reading import read_codes, read_grid
from loadstone.formats.scaled_floats import FP8_SCALES, FP8_TYPES
from loadstone.formats.weights import WeightReader, load_torch_file
from loadstone.runtimes.torch.files import map_tensor


@dataclass(frozen=True, eq=False)
class Source:
    shape: tuple[int, ...]
    dtype: str  # as stored; "packed" for GPTQ and its like
    rows: Callable[[int, int], torch.Tensor]  # from one row up to another, counted over all but the last axis
    codes: Callable[[], Codes] | None = None
    grid: Callable[[], Grid] | None = None

    @property
    def width(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def is_quantized(self) -> bool:
        return self.dtype in ("packed", *FP8_TYPES)

    def values(self) -> torch.Tensor:
        return self.rows(0, math.prod(self.shape[:-1])).view(self.shape)


def in_memory(values: torch.Tensor) -> Source:
    return Source(tuple(values.shape), str(values.dtype).removeprefix("torch."), partial(_rows_of, lambda: values))


class SourceReader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._extents = checkpoint, locate(checkpoint.tensors)
        self._shapes, reader = checkpoint.shapes, WeightReader(checkpoint.tensors)
        self._file = lru_cache(1)(load_torch_file)
        self._codes = lru_cache(1)(partial(read_codes, reader=reader))
        self._grid = lru_cache(1)(partial(read_grid, reader=reader))

    def stored(self, name: str) -> Source:
        info = self._checkpoint.tensors[name]
        return Source(info.shape, info.dtype, partial(_rows_of, partial(self._mapped, name)))

    def floats(self, name: str) -> Source:
        """`name` is one of `Checkpoint.shapes`."""
        tensors, shape = self._checkpoint.tensors, self._shapes[name]
        if layer := self._checkpoint.packed.get(name):
            codes, grid = partial(self._codes, layer), partial(self._grid, layer)
            return Source(shape, "packed", partial(_unpacked_rows, codes, grid), codes, grid)
        if name not in tensors:
            return Source(shape, "mxfp4", partial(self._mxfp4_rows, name))
        if scale := next((name + suffix for suffix in FP8_SCALES if name + suffix in tensors), None):
            return Source(shape, tensors[name].dtype, partial(self._fp8_rows, name, scale))
        return self.stored(name)

    def _mapped(self, name: str) -> torch.Tensor:
        """Mapped anew each time, so that its pages leave the process with it."""
        extent = self._extents.get(name)
        return map_tensor(extent) if extent else self._file(self._checkpoint.tensors[name].path)[name]

    def _fp8_rows(self, name: str, scale_name: str, start: int, stop: int) -> torch.Tensor:
        """A scale covers the whole matrix, a row or a block. Experts that share a tensor each have their own."""
        *leading, outputs, inputs = self._shapes[name]
        scales = self._mapped(scale_name).float()
        scales = scales.view(*scales.shape, *[1] * (len(leading) + 2 - scales.ndim))
        scales = scales.expand(*leading, -1, -1).reshape(-1, *scales.shape[-2:])
        stated = _block_size(self._checkpoint.config["quantization_config"])
        height, width = stated or (-(-outputs // scales.shape[1]), -(-inputs // scales.shape[2]))
        rows = torch.arange(start, stop)
        by_block = scales[rows // outputs, (rows % outputs // height).clamp(max=scales.shape[1] - 1)]
        by_column = by_block[:, (torch.arange(inputs) // width).clamp(max=scales.shape[2] - 1)]
        return self.stored(name).rows(start, stop).float() * by_column

    def _mxfp4_rows(self, name: str, start: int, stop: int) -> torch.Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        each = self._shapes[name][1]
        experts = slice(start // each, -(-stop // each))
        values = convert_moe_packed_tensors(*(self._mapped(name + part)[experts] for part in ("_blocks", "_scales")))
        return values.flatten(0, 1)[start % each :][: stop - start]


def _rows_of(tensor: Callable[[], torch.Tensor], start: int, stop: int) -> torch.Tensor:
    return torch.atleast_2d(tensor()).flatten(0, -2)[start:stop]


def _unpacked_rows(codes: Callable[[], Codes], grid: Callable[[], Grid], start: int, stop: int) -> torch.Tensor:
    return torch.from_numpy(grid().rows(slice(start, stop)).weights(codes()[start:stop]))


def _block_size(quantization: Mapping[str, object]) -> list[int] | None:
    """The last block may be short, so the shapes alone do not always tell."""
    groups = quantization.get("config_groups")
    stated = [quantization.get("weight_block_size")]
    stated += [group["weights"].get("block_structure") for group in groups.values()] if isinstance(groups, dict) else []
    return next((size for size in stated if isinstance(size, list)), None)
