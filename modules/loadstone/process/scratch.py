"""Folders for offload files. Each belongs to one loaded model, and goes with it however that ends."""

import shutil
import tempfile
import threading
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

from loadstone.errors import BusyError, LoadError
from loadstone.files import locked

_PREFIX, _LOCK = "loadstone-offload-", "lock"


def new_scratch(home: Path) -> Path:
    return home / f"{_PREFIX}{uuid.uuid4().hex[:12]}"


def cannot_write(home: Path, why: str | None) -> LoadError:
    return LoadError(
        f"Offload files cannot be written to {home} ({why}). Free some space, or choose another folder with "
        "--disk-cache-dir or --nvme-offload-dir."
    )


def check_writable(home: Path) -> None:
    try:
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=home, buffering=0) as file:
            file.write(bytes(4096))
    except OSError as error:
        raise cannot_write(home, error.strerror) from None


def clear_abandoned(home: Path) -> None:
    """After a power cut, or a kill of server and worker at once. A folder that is in use is locked."""
    for lock in home.glob(f"{_PREFIX}*/{_LOCK}"):
        with suppress(OSError, BusyError):
            with locked(lock, refusal="in use"):
                pass
            shutil.rmtree(lock.parent)


def folder_size(folder: Path) -> int:
    size = 0
    for path in folder.rglob("*"):
        with suppress(OSError):
            size += path.stat().st_size if path.is_file() else 0
    return size


class Scratch:
    def __init__(self, folder: Path) -> None:
        self._folder, self._held = folder, ExitStack()
        self._closing = threading.Lock()
        clear_abandoned(folder.parent)
        self._held.callback(shutil.rmtree, folder, ignore_errors=True)
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # the cache in it tells what was said
            self._held.enter_context(locked(folder / _LOCK))
        except OSError as error:
            self.close()
            raise cannot_write(folder.parent, error.strerror) from None

    def close(self) -> None:
        """Only the first call removes anything: by the second, a new worker may have the same folder."""
        with self._closing:
            self._held.close()
