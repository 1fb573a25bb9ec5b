"""What administrators change while the app runs. It has a file of its own, as the settings file is the user's."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from loadstone.errors import LoadstoneError, NotFoundError
from loadstone.files import read_record, whole_text, write_object, writing_to
from loadstone.people import require_admin
from loadstone.settings import Alias, Settings

_VERSION = 1
_LONGEST_NAME = 400


@dataclass(frozen=True)
class Saved:
    model_dirs: tuple[Path, ...] = ()
    declined_dirs: tuple[Path, ...] = ()  # other apps', which the Models tab no longer offers
    aliases: tuple[Alias, ...] = ()
    idle_seconds: float | None = None
    extensions: tuple[str, ...] = ()  # those that are on, in order


class Preferences:
    """A flag or the settings file outranks what is saved here, and cannot be changed here."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._path = settings, settings.data_dir / "preferences.json"
        self._writing = threading.Lock()
        self.saved = Saved()
        if self._path.exists():
            self.saved = read_record(self._path, Saved, _VERSION, "Update this one, or delete that file.")
        self.on_change: Callable[[], None] = lambda: None
        self.aliases = self._aliases_in_force()  # changed in place, so its readers need not be told

    @property
    def model_dirs(self) -> tuple[Path, ...]:
        return tuple(dict.fromkeys((*self._settings.model_dirs, *self.saved.model_dirs)))

    @property
    def idle_seconds(self) -> float | None:
        """None or 0 is never."""
        return self.saved.idle_seconds if self._settings.idle_seconds is None else self._settings.idle_seconds

    def add_model_dir(self, path: Path) -> None:
        require_admin("add a model folder")
        self._change(lambda saved: replace(saved, model_dirs=tuple(dict.fromkeys((*saved.model_dirs, path)))))

    def remove_model_dir(self, path: Path) -> None:
        require_admin("remove a model folder")
        if path in self._settings.model_dirs:
            raise self._fixed("That folder", "model_dir")
        self._change(lambda saved: replace(saved, model_dirs=tuple(one for one in saved.model_dirs if one != path)))

    def decline_model_dir(self, path: Path) -> None:
        self._change(lambda saved: replace(saved, declined_dirs=tuple(dict.fromkeys((*saved.declined_dirs, path)))))

    def set_idle_seconds(self, seconds: float | None) -> None:
        require_admin("change the idle timeout")
        if self._settings.idle_seconds is not None:
            raise self._fixed("The idle timeout", "idle_timeout")
        self._change(lambda saved: replace(saved, idle_seconds=seconds or None))

    def set_extension(self, name: str, *, on: bool) -> None:
        """For the next start."""
        require_admin("switch an extension on or off")
        is_fixed = (key := f"extensions:{name.lower()}") in self._settings.origins
        if is_fixed and not on:
            raise self._fixed(f"The extension {name}", key)
        if is_fixed or on == (name in self.saved.extensions):
            return

        def switch(saved: Saved) -> Saved:
            others = tuple(one for one in saved.extensions if one != name)
            return replace(saved, extensions=(*others, name) if on else others)

        self._change(switch)

    def add_alias(self, pattern: str, target: str | None, *, overwrite: bool = False) -> None:
        """`target` is a model's own name, or None for the current model."""
        require_admin("add an alias")
        alias = Alias(pattern.strip(), target)
        if not alias.pattern or len(alias.pattern) > _LONGEST_NAME or whole_text(pattern) != pattern:
            raise LoadstoneError(f"An alias is a name of 1 to {_LONGEST_NAME} characters, such as gpt-4o or claude-*.")
        self._check_not_fixed(alias.pattern)

        def add(saved: Saved) -> Saved:
            others = tuple(one for one in saved.aliases if not _is_same(one.pattern, alias.pattern))
            if others != saved.aliases and not overwrite:
                raise LoadstoneError(f"There is an alias {alias.pattern} already. Remove it first.")
            return replace(saved, aliases=(*others, alias))

        self._change(add)

    def remove_alias(self, pattern: str) -> None:
        require_admin("remove an alias")
        self._check_not_fixed(pattern)

        def remove(saved: Saved) -> Saved:
            others = tuple(one for one in saved.aliases if not _is_same(one.pattern, pattern))
            if others == saved.aliases:
                raise NotFoundError(f"There is no alias '{whole_text(pattern[:200])}'.")
            return replace(saved, aliases=others)

        self._change(remove)

    def _check_not_fixed(self, pattern: str) -> None:
        if any(_is_same(one.pattern, pattern) for one in self._settings.aliases):
            raise self._fixed(f"The alias {pattern}", "alias")

    def _fixed(self, what: str, key: str) -> LoadstoneError:
        origin = self._settings.origins.get(key, f"--{key.replace('_', '-')}")
        return LoadstoneError(f"{what} is set by {origin}. Change it there, and start Loadstone again.")

    def _aliases_in_force(self) -> list[Alias]:
        """The first that matches counts. So a whole name goes before any pattern, and a long pattern before a short."""
        fixed = self._settings.aliases
        saved = [one for one in self.saved.aliases if not any(_is_same(one.pattern, it.pattern) for it in fixed)]
        patterns = sorted((one for one in saved if one.is_pattern), key=lambda one: -len(one.pattern))
        return [*(one for one in saved if not one.is_pattern), *fixed, *patterns]

    def _change(self, changed: Callable[[Saved], Saved]) -> None:
        """It takes effect only once it is on the disk."""
        with self._writing:
            saved = changed(self.saved)
            with writing_to(self._path.parent, "--data-dir"):
                write_object(self._path, {"version": _VERSION, **TypeAdapter(Saved).dump_python(saved, mode="json")})
            self.saved = saved
            self.aliases[:] = self._aliases_in_force()
            self.on_change()


def _is_same(first: str, second: str) -> bool:
    """As a request's name is matched: in any letter case, and with or without Ollama's usual tag."""
    return len({name.strip().casefold().removesuffix(":latest") for name in (first, second)}) == 1
