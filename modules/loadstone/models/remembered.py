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
_NAMING_A_MODEL = ("draft_model", "base_model", "tokenizer")


class Remembered:
    def __init__(self, path: Path) -> None:
        self._path, self._writing = path, threading.RLock()
        self._stored = self._read()

    @property
    def last_model(self) -> str | None:
        return self._stored.get("last_model")

    @property
    def default_embedder(self) -> str | None:
        """For requests that name none. It stays, as vectors of two models cannot be compared."""
        name = self._stored.get("default_embedder")
        return name if isinstance(name, str) else None

    def set_default_embedder(self, model: str) -> None:
        with self._writing:
            self._stored["default_embedder"] = model
            self.use(self.last_model)

    def choice(self, model: str) -> tuple[str, dict[str, OptionValue]]:
        stored = self._stored["models"].get(model, {})
        return stored.get("loader", "auto"), dict(stored.get("options", {}))

    def loaded(self, model: str, loader: str, options: Options, *, is_current: bool = True) -> None:
        with self._writing:
            self._stored["models"][model] = {"loader": loader, "options": dict(options)}
            self.use(model if is_current else self.last_model)

    def copy(self, model: str, new_name: str) -> None:
        with self._writing:
            loader, options = self.choice(model)
            self._stored["models"][new_name] = {"loader": loader, "options": options}
            self.use(self.last_model)

    def rename(self, model: str, new_name: str) -> None:
        """Also where other models' options name it."""
        with self._writing:
            self.copy(model, new_name)
            self._replace(model, new_name)

    def forget(self, model: str) -> None:
        """A model that it drafted for goes on without it."""
        with self._writing:
            self._replace(model, None)

    def use(self, model: str | None) -> None:
        """At the next start."""
        with self._writing:
            self._stored["last_model"] = model
            try:
                write_object(self._path, self._stored)
            except OSError as error:
                log.warning("The model's options could not be saved in %s: %s.", self._path, error.strerror)

    def _replace(self, model: str, new_name: str | None) -> None:
        self._stored["models"].pop(model, None)
        for options in (stored.get("options", {}) for stored in self._stored["models"].values()):
            for key in (key for key in _NAMING_A_MODEL if options.get(key) == model):
                if new_name:
                    options[key] = new_name
                elif key == "draft_model":
                    del options[key]
        if new_name and self.default_embedder == model:
            self._stored["default_embedder"] = new_name
        self.use(new_name if self.last_model == model else self.last_model)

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
