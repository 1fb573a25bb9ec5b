"""The settings that an extension has changed while it ran, kept for the next start."""

import threading
from dataclasses import asdict, dataclass, replace
from typing import Any

from loadstone.errors import LoadstoneError
from loadstone.extension import Refusal
from loadstone.extension.script import Script
from loadstone.files import lowered, read_record, write_object, writing_to

_VERSION = 1


@dataclass(frozen=True)
class _Change:
    value: Any
    instead_of: Any = None  # what the settings file said then. If that has been edited since, the edit wins


@dataclass(frozen=True)
class _Stored:
    settings: dict[str, _Change]


class StoredSettings:
    def __init__(self, script: Script) -> None:
        self._script, self._path = script, script.data_dir / "remembered.json"
        self._configured = lowered(script.own_settings)
        self._changes: dict[str, _Change] = {}
        self._writing = threading.Lock()

    def restore(self) -> Script:
        """Returns the script with the stored values among its settings, so that its other processes get them too."""
        if self._path.exists():
            try:
                stored = read_record(self._path, _Stored, _VERSION, "Update this one, or delete it.").settings
            except LoadstoneError as error:
                raise Refusal(str(error)) from None
            self._changes = {key: one for key, one in stored.items() if one.instead_of == self._configured.get(key)}
            if self._changes != stored:  # or undoing the edit would bring the old value back
                self.remember({})
        values = {f"{self._script.name}-{key}": change.value for key, change in self._changes.items()}
        return replace(self._script, settings={**self._script.settings, **values})

    def remember(self, settings: dict[str, Any]) -> None:
        new = {key: _Change(value, self._configured.get(key)) for key, value in lowered(settings).items()}
        with self._writing:
            try:
                with writing_to(self._path.parent, "--data-dir"):
                    write_object(self._path, {"version": _VERSION, **asdict(_Stored(self._changes | new))})
            except LoadstoneError as error:
                raise Refusal(str(error)) from None
            self._changes |= new
