"""The soft prompts in the user's folder. Nothing here writes over a file."""

import threading
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from loadstone.engine.kept_prefixes import Recent
from loadstone.errors import BadFileError, LoadstoneError, NotFoundError
from loadstone.files import read_record, safe_file_name, write_new, write_object, writing_to
from loadstone.formats.archives import zipped
from loadstone.settings import Limits
from loadstone.softprompts import peft
from loadstone.softprompts.control_vectors import control_vector_bytes
from loadstone.softprompts.kobold import kobold_bytes
from loadstone.softprompts.reading import SUFFIXES, NotASoftPromptError, read_bytes, read_outline, read_path
from loadstone.softprompts.soft_prompt import SoftPrompt
from loadstone.units import format_names

_BIN = ".deleted"
_RENAMED, _RENAMED_VERSION = ".renamed.json", 1  # each former name, with what it is called now


@dataclass(frozen=True)
class Entry:
    name: str
    path: Path
    fingerprint: object  # changes when its files do
    prompt: SoftPrompt | None = None
    problem: BadFileError | None = None
    is_outline: bool = False  # a large deep prefix is listed without its values, which only `get` reads


@dataclass(frozen=True)
class _Renamed:
    names: dict[str, str]


def file_of(prompt: SoftPrompt) -> tuple[str, bytes]:
    """The suffix and the content that it is saved with. KoboldAI's format holds only embeddings."""
    if prompt.is_control_vector:
        return ".gguf", control_vector_bytes(prompt)
    return ".zip", zipped(peft.peft_files(prompt)) if prompt.kv_shape else kobold_bytes(prompt)


class SoftPromptLibrary:
    def __init__(self, folder: Path, limits: Limits) -> None:
        self.folder, self._limits = folder, limits
        self._known: dict[str, Entry] = {}
        self._renaming = threading.Lock()
        self._whole, self._reading = Recent[Entry](), threading.Lock()

    def entries(self) -> list[Entry]:
        """As the disk is now. A file is read again only if it has changed."""
        self._known = known = {name: self._entry(name, path) for name, path in self._paths().items()}
        return list(known.values())

    def fingerprint(self) -> int:
        """A number that changes when a soft prompt is added or removed, even if it is the same one."""
        return self.folder.stat().st_mtime_ns if self.folder.exists() else 0

    def names(self) -> list[str]:
        return [entry.name for entry in self.entries() if not isinstance(entry.problem, NotASoftPromptError)]

    def current_name(self, name: str) -> str:
        """What it has been renamed to, if it has. Chats, characters and programs may go on using the old name."""
        return name if not name or name in self._paths() else self._renamed().get(name, name)

    def get(self, name: str) -> SoftPrompt:
        name = self.current_name(name)
        self._known[name] = entry = self._entry(name, self._path(name))
        if entry.is_outline:
            entry = self._with_values(entry)
        if entry.prompt is None:
            raise BadFileError(str(entry.problem))
        return entry.prompt

    def check_free(self, name: str) -> str:
        """The name that a new soft prompt would be saved under."""
        if not name.strip():
            raise LoadstoneError("Give the soft prompt a name.")
        if self._is_taken(stem := safe_file_name(name)):
            former = "" if (now := self.current_name(stem)) == stem else f", which is now called {now}"
            raise LoadstoneError(f"There is a soft prompt named {stem} already{former}. Choose another name.")
        return stem

    def add(self, prompt: SoftPrompt) -> str:
        """Returns its name, which has a number added if the one it asked for is taken."""
        return self._write(prompt.name, *file_of(prompt))

    def add_files(self, files: Mapping[str, bytes]) -> list[str | BadFileError]:
        """For each soft prompt among some uploaded files, its name or what is wrong with it."""
        files, outcomes = dict(files), list[str | BadFileError]()
        parts = {name: name.lower() for name in files if name.lower() in (peft.CONFIG, peft.WEIGHTS, peft.OLD_WEIGHTS)}
        if peft.CONFIG in parts.values():
            adapter = {lower: files.pop(name) for name, lower in parts.items()}
            files[f"{safe_file_name(peft.suggested_name(adapter[peft.CONFIG]))}.zip"] = zipped(adapter)
        for file, data in files.items():
            stem, suffix = Path(file).stem, Path(file).suffix.lower()
            try:
                prompt = read_bytes(stem, file, data, self._limits)
            except BadFileError as error:
                outcomes.append(error)
            else:
                outcomes.append(self._write(stem, suffix, data) if suffix in SUFFIXES else self.add(prompt))
        return outcomes

    def rename(self, name: str, new_name: str) -> str:
        """Returns the name that it has got, which is as near to that one as a file's can be."""
        with self._renaming, self._writing():
            name, renamed = self.current_name(name), self._renamed()
            path, stem = self._path(name), safe_file_name(new_name)
            own = [name, *(old for old, new in renamed.items() if new == name)]
            if not new_name.strip() or stem.casefold() not in map(str.casefold, own):
                self.check_free(new_name)
            target = path.with_name(stem if path.is_dir() else stem + path.suffix)
            if target.exists() and not target.samefile(path):
                raise LoadstoneError(f"There is a file named {target.name} in {self.folder}. Choose another name.")
            # A file that shares its stem with this one would take the name over, and so the chats that use it.
            if twins := [other for other, at in self._paths().items() if at != path and name in (at.stem, at.name)]:
                raise LoadstoneError(f"{twins[0]} would then be called {name}. Rename that one first.")
            # Noted first: while the file has its old name, that name still finds it.
            names = {old: new for old, new in (renamed | dict.fromkeys(own, stem)).items() if old != stem}
            write_object(self.folder / _RENAMED, {"version": _RENAMED_VERSION, "names": names})
            path.rename(target)
        return stem

    def remove(self, name: str) -> Path:
        """Moves it to a hidden folder, from which it can be fetched back."""
        path = self._path(self.current_name(name))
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
        paths = self._paths()
        former = [old for old, new in self._renamed().items() if new in paths]
        return name.casefold() in (other.casefold() for other in (*paths, *former))

    def _renamed(self) -> dict[str, str]:
        if not (path := self.folder / _RENAMED).is_file():
            return {}
        return read_record(path, _Renamed, _RENAMED_VERSION, "Delete it: only the former names will be lost.").names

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

    def _with_values(self, outline: Entry) -> Entry:
        with self._reading:
            if (entry := self._whole.get(key := (outline.name, outline.fingerprint))) is None:
                entry = self._read(outline.name, outline.path, outline.fingerprint, whole=True)
                if entry.prompt:
                    self._whole.add(key, entry, entry.prompt.prompt_embeds.nbytes)
                else:
                    self._known[entry.name] = entry
        return entry

    def _entry(self, name: str, path: Path) -> Entry:
        fingerprint: list[object] = [path]
        for file in sorted(path.glob("adapter_*")) if path.is_dir() else [path]:
            with suppress(OSError):
                facts = file.stat()
                fingerprint.append((facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns))
        if (known := self._known.get(name)) and known.fingerprint == tuple(fingerprint):
            return known
        return self._read(name, path, tuple(fingerprint), whole=False)

    def _read(self, name: str, path: Path, fingerprint: object, *, whole: bool) -> Entry:
        try:
            outline = None if whole else read_outline(name, path, self._limits)
            prompt = outline or read_path(name, path, self._limits)
        except BadFileError as error:
            return Entry(name, path, fingerprint, problem=type(error)(str(error)))  # its traceback would hold the file
        with suppress(BadFileError):
            if self._renamed().get(safe_file_name(prompt.title)) == name:  # its file still has its first name inside
                prompt = replace(prompt, title=name)
        return Entry(name, path, fingerprint, prompt, is_outline=outline is not None)
