"""Each model's last loader and options, and which model to load at the next start."""

import logging
import threading
import time
from pathlib import Path
from typing import Any

from loadstone.errors import BadFileError
from loadstone.files import read_object, write_object
from loadstone.settings import Options, OptionValue

log = logging.getLogger(__name__)

_VERSION = 1


class Remembered:
    def __init__(self, path: Path) -> None:
        self._path, self._writing = path, threading.RLock()
        self._stored = self._read()

    @property
    def last_model(self) -> str | None:
        return self._stored.get("last_model")

    def choice(self, model: str) -> tuple[str, dict[str, OptionValue]]:
        stored = self._stored["models"].get(model, {})
        return stored.get("loader", "auto"), dict(stored.get("options", {}))

    def loaded(self, model: str, loader: str, options: Options) -> None:
        with self._writing:
            self._stored["models"][model] = {"loader": loader, "options": dict(options)}
            self.use(model)

    def use(self, model: str | None) -> None:
        """At the next start."""
        with self._writing:
            self._stored["last_model"] = model
            try:
                write_object(self._path, self._stored)
            except OSError as error:
                log.warning("The model's options could not be saved in %s: %s.", self._path, error.strerror)

    def _read(self) -> dict[str, Any]:
        empty = {"version": _VERSION, "models": {}}
        try:
            stored = empty | read_object(self._path, optional=True)
            if not _is_well_formed(stored):
                raise BadFileError(f"{self._path.name} is not laid out as Loadstone writes it.")
        except BadFileError as error:
            aside = self._path.replace(self._path.with_suffix(f".damaged-{time.time_ns()}.json"))
            log.warning("%s It was kept as %s, and every model starts from its defaults.", error, aside.name)
            return empty
        if stored["version"] != _VERSION:
            raise BadFileError(f"{self._path} was written by a newer Loadstone. Update this one.")
        return stored


def _is_well_formed(stored: dict[str, Any]) -> bool:
    return stored["version"] != _VERSION or (
        isinstance(stored["models"], dict)
        and isinstance(stored.get("last_model"), str | None)
        and all(
            isinstance(model, dict) and isinstance(model.get("loader", ""), str)
            and isinstance(model.get("options", {}), dict)
            for model in stored["models"].values()
        )
    )  # fmt: skip
