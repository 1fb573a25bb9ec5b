"""Reading files as people save them, and writing files that are whole or absent. Standard library only."""

import codecs
import json
import os
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from loadstone.errors import BadFileError


def decode_text(data: bytes, name: str) -> str:
    """Decode UTF-8, or the UTF-16 that Notepad and PowerShell write. Line ends become LF."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise BadFileError(f"{name} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), path.name)
    except OSError as error:
        raise BadFileError(f"{path.name} cannot be read: {error.strerror}.") from None


def parse_object(text: str, name: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadFileError(f"{name} is not valid JSON ({error}). Correct it or fetch it again.") from None
    if not isinstance(value, dict):
        raise BadFileError(f"{name} must hold a JSON object, in curly brackets. Correct it or fetch it again.")
    return value


def read_object(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.is_file():
        return {}
    return parse_object(read_text(path), path.name)


def write_object(path: Path, value: dict[str, Any]) -> None:
    with written_aside(path) as aside:
        aside.write_text(json.dumps(value, indent=2), encoding="utf-8")


@contextmanager
def written_aside(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It takes the place of `path` only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = path.with_name(f".{os.getpid()}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield aside
        with aside.open("r+b") as file:
            os.fsync(file.fileno())
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def writer_of(aside: Path) -> int | None:
    """The process that made a `written_aside` file, or None for any other file."""
    parts = aside.name.split(".")
    return int(parts[1]) if len(parts) == 4 and parts[3] == "tmp" and parts[1].isdigit() else None


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a lock among processes, waiting for it if need be. The system frees it if the holder dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        while not _try_lock(file.fileno()):
            time.sleep(0.2)
        yield


def _try_lock(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True
