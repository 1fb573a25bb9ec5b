"""A checkpoint's weights, read as floats a few rows at a time, however they are stored."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import torch

from loadstone.formats.checkpoint import Checkpoint
from loadstone.formats.extents import locate
from loadstone.formats.packed.bits import Codes
from loadstone.formats.packed.layer import Grid
from loadstone.formats.packed.reading import read_codes, read_grid
from loadstone.formats.scaled_floats import FP8_TYPES
from loadstone.formats.weights import WeightReader, load_torch_file
from loadstone.runtimes.torch.files import map_tensor
from loadstone.runtimes.torch.scaled_floats import ScaledWeights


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
        self._scaled = ScaledWeights(checkpoint, self._mapped)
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
        if self._scaled.is_scaled(name):
            return Source(shape, tensors[name].dtype if name in tensors else "mxfp4", partial(self._scaled.rows, name))
        return self.stored(name)

    def _mapped(self, name: str) -> torch.Tensor:
        """Mapped anew each time, so that its pages leave the process with it."""
        extent = self._extents.get(name)
        return map_tensor(extent) if extent else self._file(self._checkpoint.tensors[name].path)[name]


def _rows_of(tensor: Callable[[], torch.Tensor], start: int, stop: int) -> torch.Tensor:
    return torch.atleast_2d(tensor()).flatten(0, -2)[start:stop]


def _unpacked_rows(codes: Callable[[], Codes], grid: Callable[[], Grid], start: int, stop: int) -> torch.Tensor:
    return torch.from_numpy(grid().rows(slice(start, stop)).weights(codes()[start:stop]))
