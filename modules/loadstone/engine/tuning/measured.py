"""Remembers what has been measured on this machine. A file that is old, damaged or missing is measured again."""

import hashlib
import time
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from loadstone.errors import BadFileError
from loadstone.files import read_object, write_object
from loadstone.hardware.system import processor_name

T = TypeVar("T")

_VERSION = 1
_KEPT_SECONDS = 30 * 24 * 3600  # so that a choice that was made on a busy day does not stand for ever


class Measured:
    """`subject` is all that the results depend on, besides the processor. With no folder, nothing is remembered."""

    def __init__(self, folder: Path | None = None, *subject: object) -> None:
        name = hashlib.sha256(repr((processor_name(), subject)).encode()).hexdigest()[:32]
        self._path = folder / f"{name}.json" if folder else None
        self._results: dict[str, object] = {"version": _VERSION, "since": time.time()}
        with suppress(BadFileError, KeyError, TypeError):
            stored = read_object(self._path) if self._path else {}
            if stored["version"] == _VERSION and 0 <= time.time() - stored["since"] < _KEPT_SECONDS:
                self._results = stored

    def get(self, name: str, kind: type[T]) -> T | None:
        return value if isinstance(value := self._results.get(name), kind) else None

    def set(self, name: str, value: object) -> None:
        if self._results.get(name) != value:
            self._results[name] = value
            if self._path:
                with suppress(OSError):
                    write_object(self._path, self._results)
