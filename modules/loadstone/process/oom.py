"""Tells running out of memory from other failures. Each library has its own way to say it."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from loadstone.errors import LoadstoneError, OutOfMemoryError

_ON_GPU = re.compile(r"(CUDA|HIP|MPS).{0,20}out of memory|CUBLAS_STATUS_ALLOC_FAILED")
_IN_RAM = re.compile(r"can't allocate memory|Cannot allocate memory|not enough memory|bad_alloc")


@contextmanager
def explaining_oom() -> Iterator[None]:
    try:
        yield
    except LoadstoneError:
        raise
    except Exception as error:
        if _ON_GPU.search(str(error)):
            raise OutOfMemoryError("The GPU ran out of memory.", on_gpu=True) from None
        if isinstance(error, MemoryError) or getattr(error, "errno", 0) == errno.ENOMEM or _IN_RAM.search(str(error)):
            raise OutOfMemoryError("The system ran out of memory.") from None
        raise


def kills_for_memory() -> int | None:
    """How many processes the system has killed for their memory, where it says."""
    try:
        count = re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)
    except OSError:
        return None
    return int(count[1]) if count else None
