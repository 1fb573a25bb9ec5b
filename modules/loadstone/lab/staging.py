"""Where results are built. One appears whole or not at all."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loadstone.errors import LoadstoneError
from loadstone.models.memory.budget import DISK_HEADROOM
from loadstone.process.scratch import Scratch, clear_abandoned, new_scratch
from loadstone.units import format_bytes

_STAGING = ".loadstone-work"  # the catalog passes over hidden folders


@dataclass(frozen=True)
class Way:
    """How one copy of a model is made."""

    label: str  # for its name
    settings: Mapping[str, Any]  # all that decides the result, but for the text
    size: int  # about
    extra_bytes: int  # of disk space, meanwhile
    make: Callable[[Path], list[str]]  # given its folder. It returns notes
    calibration: Mapping[str, Any] | None = None


def spare_disk(home: Path) -> int:
    existing = next(folder for folder in (home, *home.parents) if folder.exists())
    return max(0, shutil.disk_usage(existing).free - DISK_HEADROOM)


def check_disk(home: Path, needed: int, flag: str) -> None:
    if needed > (free := spare_disk(home)):
        raise LoadstoneError(
            f"That needs up to {format_bytes(needed)} of disk space, and {home} has {format_bytes(free)} to "
            f"spare. Free some space, or choose another {flag}."
        )


@contextmanager
def staging(home: Path, name: str) -> Iterator[Path]:
    """A folder to build the result in. It goes when the block ends, with whatever is put beside it."""
    (shop := home / _STAGING).mkdir(parents=True, exist_ok=True)
    try:
        with closing(Scratch(scratch := new_scratch(shop))):  # this clears what a killed job has left
            (result := scratch / "result" / name).mkdir(parents=True)
            yield result
    finally:
        with suppress(OSError):  # another job is at work in it
            shop.rmdir()


def clear_staging(home: Path) -> None:
    """Removes what killed jobs have left. The folder of a job that is at work is locked, and stays."""
    with suppress(OSError):
        clear_abandoned(home / _STAGING)
        (home / _STAGING).rmdir()


def beside(result: Path, name: str) -> Path:
    """For an intermediate."""
    return result.parents[1] / name


def flush(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("r+b") as file:
            os.fsync(file.fileno())
