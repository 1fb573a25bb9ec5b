"""The soft prompts in the user's folder. Nothing here writes over a file."""

import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from loadstone.errors import BadFileError, LoadstoneError, NotFoundError
from loadstone.files import safe_file_name, write_new, writing_to
from loadstone.formats.archives import zipped
from loadstone.settings import Limits
from loadstone.softprompts import peft
from loadstone.softprompts.kobold import kobold_bytes
from loadstone.softprompts.reading import SUFFIXES, NotASoftPromptError, read_bytes, read_path
from loadstone.softprompts.soft_prompt import SoftPrompt
from loadstone.units import format_names

_BIN = ".deleted"


@dataclass(frozen=True)
class Entry:
    name: str
    path: Path
    fingerprint: object  # changes when its files do
    prompt: SoftPrompt | None = None
    problem: BadFileError | None = None


class SoftPromptLibrary:
    def __init__(self, folder: Path, limits: Limits) -> None:
        self.folder, self._limits = folder, limits
        self._known: dict[str, Entry] = {}

    def entries(self) -> list[Entry]:
        """As the disk is now. A file is read again only if it has changed."""
        self._known = known = {name: self._entry(name, path) for name, path in self._paths().items()}
        return list(known.values())

    def fingerprint(self) -> int:
        """A number that changes when a soft prompt is added or removed, even if it is the same one."""
        return self.folder.stat().st_mtime_ns if self.folder.exists() else 0

    def names(self) -> list[str]:
        return [entry.name for entry in self.entries() if not isinstance(entry.problem, NotASoftPromptError)]

    def get(self, name: str) -> SoftPrompt:
        self._known[name] = entry = self._entry(name, self._path(name))
        if entry.prompt is None:
            raise BadFileError(str(entry.problem))
        return entry.prompt

    def check_free(self, name: str) -> str:
        """The name that a new soft prompt would be saved under."""
        if not name.strip():
            raise LoadstoneError("Give the soft prompt a name.")
        if self._is_taken(stem := safe_file_name(name)):
            raise LoadstoneError(f"There is a soft prompt named {stem} already. Choose another name.")
        return stem

    def add(self, prompt: SoftPrompt) -> str:
        """Returns its name, which has a number added if the one it asked for is taken."""
        return self._write(prompt.name, ".zip", kobold_bytes(prompt))

    def add_files(self, files: Mapping[str, bytes]) -> list[str | BadFileError]:
        """For each soft prompt among some uploaded files, its name or what is wrong with it."""
        files, outcomes = dict(files), list[str | BadFileError]()
        parts = {name: name.lower() for name in files if name.lower() in (peft.CONFIG, peft.WEIGHTS, peft.OLD_WEIGHTS)}
        if peft.CONFIG in parts.values():
            files["peft-adapter.zip"] = zipped({lower: files.pop(name) for name, lower in parts.items()})
        for file, data in files.items():
            stem, suffix = Path(file).stem, Path(file).suffix.lower()
            try:
                prompt = read_bytes(stem, file, data, self._limits)
            except BadFileError as error:
                outcomes.append(error)
            else:
                outcomes.append(self._write(stem, suffix, data) if suffix in SUFFIXES else self.add(prompt))
        return outcomes

    def remove(self, name: str) -> Path:
        """Moves it to a hidden folder, from which it can be fetched back."""
        path = self._path(name)
        with self._writing():
            (kept := self.folder / _BIN / str(time.time_ns())).mkdir(parents=True)
            return path.rename(kept / path.name)

    def _write(self, name: str, suffix: str, data: bytes) -> str:
        stem = safe_file_name(name)
        with self._writing():
            for number in count(1):
                own = stem if number == 1 else f"{stem}-{number}"
                if not self._is_taken(own) and write_new(self.folder / f"{own}{suffix}", data):
                    break
        return own

    def _writing(self) -> AbstractContextManager[None]:
        return writing_to(self.folder, "--softprompt-dir")

    def _is_taken(self, name: str) -> bool:
        return name.casefold() in (other.casefold() for other in self._paths())

    def _path(self, name: str) -> Path:
        """Names are looked up, never joined to a path."""
        if (path := self._paths().get(name)) is None:
            names = self.names()
            cure = f"Choose from {format_names(names)}." if names else f"Train one, or put its file in {self.folder}."
            raise NotFoundError(f"There is no soft prompt named '{name}'. {cure}")
        return path

    def _paths(self) -> dict[str, Path]:
        listed = sorted(self.folder.glob("[!.]*"))
        files = {suffix: [p for p in listed if p.suffix.lower() == suffix and p.is_file()] for suffix in SUFFIXES}
        folders = [path for path in listed if (path / peft.CONFIG).is_file()]
        found: dict[str, Path] = {}
        for path in (*files.pop(".zip"), *folders, *(path for paths in files.values() for path in paths)):
            usual, longer = (path.name, f"{path.name}/") if path in folders else (path.stem, path.name)
            found[longer if usual in found else usual] = path
        return dict(sorted(found.items(), key=lambda item: item[0].casefold()))

    def _entry(self, name: str, path: Path) -> Entry:
        fingerprint: list[object] = [path]
        for file in sorted(path.glob("adapter_*")) if path.is_dir() else [path]:
            with suppress(OSError):
                facts = file.stat()
                fingerprint.append((facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns))
        if (known := self._known.get(name)) and known.fingerprint == fingerprint:
            return known
        try:
            return Entry(name, path, fingerprint, read_path(name, path, self._limits))
        except BadFileError as error:
            return Entry(name, path, fingerprint, problem=type(error)(str(error)))  # its traceback would hold the file
