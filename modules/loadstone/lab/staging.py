"""Builds the lab's results in a hidden folder, so that each appears whole or not at all."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loadstone.errors import LoadstoneError
from loadstone.files import read_text
from loadstone.models.memory.budget import DISK_HEADROOM
from loadstone.process.scratch import Scratch, clear_abandoned, new_scratch
from loadstone.runtimes.configs import TorchConfig
from loadstone.units import format_bytes

_STAGING = ".loadstone-work"  # the catalog passes over hidden folders
_OF_THE_TOKENIZER = (
    "tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt", "chat_template.*",
)  # fmt: skip
_OF_THE_MODEL = ("generation_config.json", "*.py", "LICENSE*", "NOTICE*")


@dataclass(frozen=True)
class CopyPlan:
    """How one copy of a model is made."""

    label: str  # for its name
    settings: Mapping[str, Any]  # all that decides the result, but for the text
    size: int  # about
    extra_bytes: int  # of disk space, meanwhile
    make: Callable[[Path], list[str]]  # given its folder. It returns notes
    calibration: Mapping[str, Any] | None = None


def free_disk(home: Path) -> int:
    existing = next(folder for folder in (home, *home.parents) if folder.exists())
    return max(0, shutil.disk_usage(existing).free - DISK_HEADROOM)


def check_disk(home: Path, needed: int, flag: str) -> None:
    if needed > (free := free_disk(home)):
        raise LoadstoneError(
            f"That needs up to {format_bytes(needed)} of disk space, and {home} has {format_bytes(free)} to "
            f"spare. Free some space, or choose another {flag}."
        )


@contextmanager
def staging(home: Path, name: str) -> Iterator[Path]:
    """A folder to build the result in. It goes when the block ends, with whatever is put beside it."""
    (root := home / _STAGING).mkdir(parents=True, exist_ok=True)
    try:
        with closing(Scratch(scratch := new_scratch(root))):  # this clears what a killed job has left
            (result := scratch / "result" / name).mkdir(parents=True)
            yield result
    finally:
        with suppress(OSError):  # another job is at work in it
            root.rmdir()


def clear_staging(home: Path) -> None:
    """Removes what killed jobs have left. The folder of a job that is at work is locked, and stays."""
    with suppress(OSError):
        clear_abandoned(home / _STAGING)
        (home / _STAGING).rmdir()


def beside(result: Path, name: str) -> Path:
    """A path for an intermediate file, which is removed with the staging folder."""
    return result.parents[1] / name


def copy_companions(runtime_config: TorchConfig, target: Path) -> None:
    """Copy the source's tokenizer, licence and code to go with new weights. Libraries alter a tokenizer they save."""
    files = {
        path.name: path
        for folder, patterns in (
            (runtime_config.folder, _OF_THE_MODEL),
            (runtime_config.tokenizer.folder, _OF_THE_TOKENIZER),
        )
        for pattern in patterns
        for path in folder.glob(pattern)
        if path.is_file()
    }
    for name, path in (files | {"tokenizer.json": runtime_config.tokenizer.definition}).items():
        if name.endswith(".json"):  # transformers takes no BOM
            (target / name).write_text(read_text(path), encoding="utf-8")
        else:
            shutil.copyfile(path, target / name)


def flush(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("r+b") as file:
            os.fsync(file.fileno())
