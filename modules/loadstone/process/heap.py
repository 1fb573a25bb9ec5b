"""Keeps glibc from holding on to what a load frees between the weights, which can be more than the weights."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from loadstone.units import MIB

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # malloc.h's numbers


@contextmanager
def freeing_at_once(*, for_good: bool) -> Iterator[None]:
    """`for_good` suits an offloaded model, whose memory matters more than the time to read a prompt."""
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    if not (library and hasattr(library, "malloc_trim")):
        yield
        return
    library.mallopt(_MMAP_THRESHOLD, MIB // 16)
    yield
    library.malloc_trim(0)
    if not for_good:  # the most that it would have come to by itself. Below it, a step's buffers are reused
        library.mallopt(_MMAP_THRESHOLD, 32 * MIB)
        library.mallopt(_TRIM_THRESHOLD, 64 * MIB)
