"""One enabled extension, and the guard around every call of its code."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from loadstone.errors import ForbiddenError, LoadstoneError
from loadstone.extension import Extension, Forbidden, Refusal
from loadstone.extension.script import Script, describe
from loadstone.extension.workers import WorkerFailure

log = logging.getLogger(__name__)


class ExtensionError(LoadstoneError):
    status = 500
    code = "extension_failed"


class Enabled:
    def __init__(self, script: Script) -> None:
        self.script, self.name = script, script.name
        self.module, self.api = ModuleType(script.name), Extension()
        self.started = False  # it was imported and set up, so it can be switched on again
        self.problem = ""  # why it is off
        self.notes: list[str] = []

    @property
    def is_on(self) -> bool:
        return self.started and not self.problem

    @property
    def params(self) -> dict[str, object]:
        return params if isinstance(params := getattr(self.module, "params", None), dict) else {}

    @property
    def title(self) -> str:
        return self.api.title or str(self.params.get("display_name") or self.name)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            log.warning("The extension %s: %s", self.name, text)

    def switch_off(self, place: str, why: str) -> str:
        self.problem = f"The extension {self.name} failed in {place}, and has been switched off. {why}"
        log.error("%s", self.problem)
        return self.problem

    @contextmanager
    def guarded(self, place: str) -> Iterator[None]:
        """Whatever the block raises leaves as a LoadstoneError. All but a refusal switch the extension off."""
        try:
            yield
        except Forbidden as refusal:
            raise ForbiddenError(f"{self.title}: {refusal}") from None
        except Refusal as refusal:
            raise LoadstoneError(f"{self.title}: {refusal}") from None
        except (Exception, SystemExit) as error:
            log.warning("In the extension %s:", self.name, exc_info=True)
            why = str(error) if isinstance(error, WorkerFailure) else describe(error)
            raise ExtensionError(self.switch_off(place, why)) from None

    @contextmanager
    def attempt(self, place: str) -> Iterator[None]:
        """For where there is no one to tell but the Extensions tab."""
        try:
            with self.guarded(place):
                yield
        except LoadstoneError as error:
            if not isinstance(error, ExtensionError):
                self.switch_off(place, str(error))
