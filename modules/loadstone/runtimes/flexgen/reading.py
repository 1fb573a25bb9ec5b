"""Reads a block's tensors from disk, in the cheapest way that the system's page cache allows.

Files are mapped, which costs next to nothing once they are cached. If a block has left the cache by its next turn, the
cache is too small for the model, and filling it only takes the processor's time. From then on, reads go past it.
"""

import mmap
import os
import random
import sys
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch

from loadstone.formats.extents import Extent
from loadstone.runtimes.torch.files import map_extent, open_extent, read_into, typed, view_of

_SECTOR = 4096  # a direct read starts and ends on a multiple of this


class BlockReader:
    def __init__(self, blocks: Sequence[Sequence[Extent]], buffers: int) -> None:
        """What a read returns stays valid until `buffers` more have been made."""
        self._blocks, self._count = blocks, buffers
        self._seen: set[int] = set()
        self._buffers: list[torch.Tensor] = []

    def map_if_cached(self, block: int) -> list[torch.Tensor] | None:
        extents = self._blocks[block]
        if extents and (self._buffers or not _is_cached(extents)):
            return None
        self._seen.add(block)
        return [view_of(map_extent(extent, mmap.ACCESS_READ), extent) for extent in extents]

    def read(self, block: int) -> list[torch.Tensor]:
        """Other threads run meanwhile."""
        extents = self._blocks[block]
        cached = not extents or _is_cached(extents)
        if sys.platform == "linux" and block in self._seen and not (cached or self._buffers):
            size = max(sum(map(_padded_size, own)) for own in self._blocks)
            self._buffers = [_aligned(size) for _ in range(self._count)]
        self._seen.add(block)
        if not self._buffers:
            return [_paged_in(extent) for extent in extents]
        self._buffers.append(buffer := self._buffers.pop(0))
        rooms = buffer[: sum(sizes := [*map(_padded_size, extents)])].split(sizes)
        return [_copied(extent, room, direct=not cached) for extent, room in zip(extents, rooms, strict=False)]


def _is_cached(extents: Sequence[Extent]) -> bool:
    """Going by a few bytes. They are chosen anew each time, as asking for one brings it in. Only Linux tells."""
    if sys.platform != "linux":
        return False
    with suppress(OSError):
        for extent in random.choices(extents, [extent.info.size for extent in extents], k=3):
            with open_extent(extent) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
                place = extent.offset + random.randrange(extent.info.size)
                os.preadv(file.fileno(), [bytearray(1)], place, os.RWF_NOWAIT)
        return True
    return False


def _paged_in(extent: Extent) -> torch.Tensor:
    mapping = map_extent(extent, mmap.ACCESS_READ)
    if sys.platform == "linux":
        with suppress(OSError):  # the disk is then read in large pieces, which are also cheaper to map again
            mapping.madvise(mmap.MADV_HUGEPAGE)
    np.frombuffer(mapping, np.uint8)[:: mmap.PAGESIZE].sum()
    return view_of(mapping, extent)


def _copied(extent: Extent, room: torch.Tensor, *, direct: bool) -> torch.Tensor:
    lead, info = extent.offset % _SECTOR, extent.info
    data, done = room[lead : lead + info.size], 0
    if direct and sys.platform == "linux":
        with suppress(OSError):  # not every file system can
            descriptor = os.open(info.path, os.O_RDONLY | os.O_DIRECT)
            try:
                done = os.preadv(descriptor, [room.numpy()], extent.offset - lead)
            finally:
                os.close(descriptor)
    return typed(data, info) if done >= lead + info.size else read_into(data, extent)


def _padded_size(extent: Extent) -> int:
    return -(-(extent.offset % _SECTOR + extent.info.size) // _SECTOR) * _SECTOR


def _aligned(size: int) -> torch.Tensor:
    assert sys.platform == "linux"
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
