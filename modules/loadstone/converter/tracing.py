"""Finds where each value of a converted tensor comes from, without reading any.

The converter mostly splits, permutes and stacks. Its operations are run on a stand-in that holds, for each axis, how
far each index lies from the first in the source. With that, a tensor of any size is written a few rows at a time, and
packed codes move with their scales.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from loadstone.converter.sources import Source

_VALUES_AT_ONCE = 2**21
_SOURCE_STEP = 2**40  # between the addresses of two sources
_aten = torch.ops.aten


class _ComputedError(Exception):
    """The values are not merely moved."""


@dataclass(frozen=True)
class Run:
    """Rows of a converted tensor that follow each other, and come from one source."""

    source: Source
    starts: torch.Tensor  # the place of each row's first value in the flattened source
    columns: torch.Tensor  # the place of each value, from its row's first

    def values(self) -> torch.Tensor:
        width, count = self.source.width, len(self.columns)
        first = int(self.starts.min() + self.columns.min()) // width
        last = int(self.starts.max() + self.columns.max()) // width
        flat, starts = self.source.rows(first, last + 1).flatten(), self.starts - first * width
        if torch.equal(self.columns, torch.arange(count)):
            return flat.unfold(0, count, 1).index_select(0, starts)
        return flat[starts[:, None] + self.columns]

    def rows_and_columns(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Of the source. None if it was transposed."""
        width = self.source.width
        columns = self.starts[0] % width + self.columns
        is_upright = (
            self.starts % width == self.starts[0] % width
        ).all() and 0 <= columns.min() <= columns.max() < width
        return (self.starts // width, columns) if is_upright else None


def trace(lazy: Any) -> list[Run] | None:
    """`lazy` is one of the converter's deferred tensors. None if its values are computed."""
    sources = dict[Source, int]()

    def follow(node: Any) -> Any:
        if node._data is not None:
            raise _ComputedError
        if isinstance(source := node._args[0], Source):
            strides = torch.empty(source.shape, device="meta").stride()
            axes = [torch.arange(size) * stride for size, stride in zip(source.shape, strides, strict=True)]
            return _Addresses(sources.setdefault(source, len(sources)) * _SOURCE_STEP, axes)
        return node._func(*node._recurse_apply(node._args, follow), **node._kwargs)

    try:
        found = follow(lazy)
        rows, columns = _reshaped(found.axes, (found.shape[:-1].numel(), found.shape[-1]))
    except _ComputedError:
        return None
    if columns.abs().max() >= _SOURCE_STEP // 2:  # a row has parts of two sources
        return None
    starts, listed = rows + found.first, [*sources]
    numbers, counts = torch.unique_consecutive(starts // _SOURCE_STEP, return_counts=True)
    parts = zip(numbers.tolist(), starts.split(counts.tolist()), strict=True)
    return [Run(listed[number], part % _SOURCE_STEP, columns) for number, part in parts]


def parts_of(lazy: Any, runs: list[Run] | None) -> Iterator[Run | torch.Tensor]:
    """A few rows at a time. With no `runs`, the whole is computed first."""
    rows = max(1, _VALUES_AT_ONCE // lazy.shape[-1])
    if runs is None:
        yield from type(lazy).to_eager(lazy).flatten(0, -2).split(rows)
    for run in runs or ():
        yield from (Run(run.source, starts, run.columns) for starts in run.starts.split(rows))


def evaluate(lazy: Any) -> torch.Tensor:
    """Reads no more of a large source than it needs."""
    if lazy.ndim < 2:
        return type(lazy).to_eager(lazy)
    parts = [part.values() if isinstance(part, Run) else part for part in parts_of(lazy, trace(lazy))]
    return torch.cat(parts).view(lazy.shape)


def sources_of(lazy: Any) -> list[Source]:
    found = [one for one in lazy._args if isinstance(one, Source)]
    lazy._recurse_apply(lazy._args, lambda node: found.extend(sources_of(node)))
    return found


class _Addresses(torch.Tensor):  # type: ignore[misc]
    """The value at [i, j, ...] comes from the address first + axes[0][i] + axes[1][j] + ..."""

    def __new__(cls, first: int, axes: Sequence[torch.Tensor]) -> Any:
        return torch.Tensor._make_wrapper_subclass(cls, [len(axis) for axis in axes], dtype=torch.float32)

    def __init__(self, first: int, axes: Sequence[torch.Tensor]) -> None:
        if not all(map(len, axes)):
            raise _ComputedError
        self.first, self.axes = first + sum(int(axis[0]) for axis in axes), [axis - axis[0] for axis in axes]

    @classmethod
    def __torch_dispatch__(cls, operation: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        subject, *rest = args
        options = kwargs or {}
        if operation is _aten.stack.default:
            return _joined([part.unsqueeze(*rest or [0]) for part in subject], *rest)
        if operation is _aten.cat.default:
            return _joined(subject, *rest)
        if not isinstance(subject, cls):
            raise _ComputedError
        if operation is _aten.clone.default:
            return cls(subject.first, subject.axes)
        if operation in (_aten.view.default, _aten._unsafe_view.default):
            shape = torch.empty(subject.shape, device="meta").view(*rest).shape
            return cls(subject.first, _reshaped(subject.axes, shape))
        if operation not in _VIEWS:
            raise _ComputedError
        # A view of one axis's addresses, spread over the whole shape, takes no memory.
        spread = [axis.view(-1, *[1] * (subject.ndim - 1 - at)) for at, axis in enumerate(subject.axes)]
        views = [operation(axis.expand(subject.shape), *rest, **options) for axis in spread]
        if isinstance(views[0], torch.Tensor):
            return _summed(subject.first, views)
        return [_summed(subject.first, terms) for terms in zip(*views, strict=True)]


_VIEWS = {
    getattr(packet, overload)
    for packet in (
        *(_aten.permute, _aten.transpose, _aten.t, _aten.squeeze, _aten.unsqueeze, _aten.alias, _aten.detach),
        *(_aten.slice, _aten.select, _aten.split, _aten.split_with_sizes, _aten.unbind),
    )
    for overload in packet.overloads()
}


def _summed(first: int, terms: Sequence[torch.Tensor]) -> _Addresses:
    if not terms[0].numel():
        raise _ComputedError
    corner = (0,) * terms[0].ndim
    edges = [(*corner[:at], slice(None), *corner[at + 1 :]) for at in range(len(corner))]
    axes = [torch.stack([term[edge] - term[corner] for term in terms]).sum(0) for edge in edges]
    return _Addresses(first + sum(int(term[corner]) for term in terms), axes)


def _joined(parts: Sequence[Any], along: int = 0) -> _Addresses:
    if not all(isinstance(part, _Addresses) for part in parts):
        raise _ComputedError
    axes, along = [*parts[0].axes], along % parts[0].ndim
    if not all(torch.equal(axis, part.axes[at]) for part in parts for at, axis in enumerate(axes) if at != along):
        raise _ComputedError
    axes[along] = torch.cat([part.first + part.axes[along] for part in parts])
    return _Addresses(0, axes)


def _reshaped(axes: Sequence[torch.Tensor], shape: Sequence[int]) -> list[torch.Tensor]:
    old, merged, new = iter(axes), torch.zeros(1, dtype=torch.int64), []
    for size in shape:
        while len(merged) % size:
            merged = (merged[:, None] + next(old)).flatten()
        grid = merged.view(size, -1)
        axis, merged = grid[:, 0], grid[0]
        if not torch.equal(grid, axis[:, None] + merged):
            raise _ComputedError
        new.append(axis)
    return new
