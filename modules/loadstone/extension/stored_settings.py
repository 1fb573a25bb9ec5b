"""The settings that an extension has changed while it ran, kept for the next start."""

import threading
from contextlib import suppress
from dataclasses import replace
from typing import Any

from loadstone.errors import BadFileError, LoadstoneError
from loadstone.extension import Refusal
from loadstone.extension.script import Script
from loadstone.files import lowered, read_object, write_object, writing_to

_VERSION = 1


class StoredSettings:
    """Each is stored with what the settings file said then. If that has been edited since, the edit wins."""

    def __init__(self, script: Script) -> None:
        self._script, self._path = script, script.data_dir / "remembered.json"
        self._configured = lowered(script.own_settings)
        self._changes: dict[str, dict[str, Any]] = {}
        self._writing = threading.Lock()

    def restore(self) -> Script:
        """Returns the script with the stored values among its settings, so that its other processes get them too."""
        try:
            stored = self._read()
            self._changes = {
                key: change for key, change in stored.items() if change.get("instead_of") == self._configured.get(key)
            }
            if self._changes != stored:  # or undoing the edit would bring the old value back
                self._write(self._changes)
        except LoadstoneError as error:
            raise Refusal(str(error)) from None
        values = {f"{self._script.name}-{key}": change["value"] for key, change in self._changes.items()}
        return replace(self._script, settings={**self._script.settings, **values})

    def remember(self, settings: dict[str, Any]) -> None:
        with self._writing:
            changes = dict(self._changes)
            for key, value in lowered(settings).items():
                changes[key] = {"value": value, "instead_of": self._configured.get(key)}
            try:
                self._write(changes)
            except LoadstoneError as error:
                raise Refusal(str(error)) from None
            self._changes = changes

    def _read(self) -> dict[str, dict[str, Any]]:
        if not self._path.exists():
            return {}
        with suppress(BadFileError):
            stored = read_object(self._path)
            changes = stored.get("settings")
            is_whole = isinstance(changes, dict) and all(map(_is_change, changes.values()))
            if stored.get("version") == _VERSION and is_whole:
                return dict(stored["settings"])
        raise BadFileError(f"{self._path} is damaged, or a newer Loadstone wrote it. Update this one, or delete it.")

    def _write(self, changes: dict[str, dict[str, Any]]) -> None:
        with writing_to(self._path.parent, "--data-dir"):
            write_object(self._path, {"version": _VERSION, "settings": changes})


def _is_change(stored: object) -> bool:
    return isinstance(stored, dict) and "value" in stored
