"""Small named records, such as presets: those that everyone shares, and each person's own, in a folder inside that.

A name is kept inside its file, and never used as a path.
"""

import hashlib
import json
import logging
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from pydantic import TypeAdapter, ValidationError

from loadstone.errors import BadFileError, LoadstoneError, NotFoundError
from loadstone.files import read_object, safe_file_name, write_new, writing_to, written_aside
from loadstone.people import acting, require_admin
from loadstone.units import format_names

log = logging.getLogger(__name__)

_VERSION = 1
_LONGEST_NAME = 200


class _Named(Protocol):
    @property
    def name(self) -> str: ...


Record = TypeVar("Record", bound=_Named)


class JsonStore(Generic[Record]):
    """It holds what the person who is acting can see. A record's id is its file's stem, which never changes."""

    def __init__(self, folder: Path, kind: type[Record]) -> None:
        self._shared, self._adapter, self._noun = folder, TypeAdapter(kind), kind.__name__.lower()
        self._known: dict[Path, dict[Path, tuple[object, Record | str]]] = {}  # by folder
        self._writing = threading.RLock()

    def all(self) -> dict[str, Record]:
        records = [(key, record) for key, record in self._scan().items() if not isinstance(record, str)]
        return dict(sorted(records, key=lambda item: item[1].name.casefold()))

    def problems(self) -> list[str]:
        return [problem for problem in self._scan().values() if isinstance(problem, str)]

    def get(self, key: str) -> Record:
        if (record := self._scan().get(key)) is None:
            raise NotFoundError(f"The {self._noun} {key} has been deleted. Choose another, or none.")
        if isinstance(record, str):
            raise BadFileError(record)
        return record

    def find(self, name: str) -> str | None:
        """The person's own comes before a shared one that has since been given the same name."""
        named = [key for key, one in self.all().items() if one.name.casefold() == name.strip().casefold()]
        return max(named, key=self.is_own, default=None)

    def is_own(self, key: str) -> bool:
        return key in self._scan_folder(self._own)

    def own_keys(self) -> set[str]:
        return {*self._scan_folder(self._own)}

    def may_change(self, key: str) -> bool:
        return acting().is_admin or self.is_own(key)

    def require(self, name: str) -> str:
        if (key := self.find(name)) is None:
            names = format_names([one.name for one in self.all().values()]) or "none yet"
            raise NotFoundError(f"There is no {self._noun} named '{name}'. There are: {names}.")
        return key

    def save(self, record: Record, key: str | None = None) -> str:
        """In the place of the record with that id, or else as a new one. Returns its id.

        A user's new record is their own. Those that are made with no user name are shared.
        """
        if not 0 < len(record.name.strip()) <= _LONGEST_NAME:
            raise LoadstoneError(f"Give the {self._noun} a name, of at most {_LONGEST_NAME} characters.")
        data = self.as_file(record)
        with self._writing, writing_to(self._shared, "--data-dir"):
            old = self.all().get(key or "")
            if not (old and old.name == record.name) and self.find(record.name) not in (None, key):
                raise LoadstoneError(f"There is a {self._noun} named {record.name} already. Choose another name.")
            if key and old:
                with written_aside(self._changeable(key, "change")) as aside:
                    aside.write_bytes(data)
                return key
            if acting().name or not acting().is_admin:
                # The id stays if it is shared later, so it must differ from everyone's, and tell nothing of theirs.
                key = f"{safe_file_name(record.name)}-{secrets.token_hex(6)}"
                write_new(self._own / f"{key}.json", data)
                return key
            # A chat may still name a deleted record, and must not be given a stranger in its place.
            taken = {path.stem.casefold() for path in self._shared.rglob("*.json")}
            stem = safe_file_name(record.name)
            keys = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
            return next(k for k in keys if k.casefold() not in taken and write_new(self._shared / f"{k}.json", data))

    def share(self, key: str, shared: bool) -> None:
        """Gives one of the administrator's own to everyone, or takes a shared one for their own."""
        require_admin(f"share a {self._noun}")
        with self._writing, writing_to(self._shared, "--data-dir"):
            path, folder = self._changeable(key, "share"), self._shared if shared else self._own
            if path.parent != folder:
                name, others = self.get(key).name, self._scan_folder(folder).values()
                if (folder / path.name).exists() or name in (one.name for one in others if not isinstance(one, str)):
                    raise LoadstoneError(f"There is another {self._noun} named {name} there. Rename this one first.")
                folder.mkdir(parents=True, exist_ok=True)
                path.rename(folder / path.name)

    def as_file(self, record: Record) -> bytes:
        return json.dumps({"version": _VERSION, **self._adapter.dump_python(record)}, indent=2).encode()

    def add(self, name: str, make: Callable[[str], Record]) -> str:
        """Under that name, with a number if it is taken."""
        with self._writing:
            name = " ".join(name.split())[: _LONGEST_NAME - 10]
            names = (name if number == 1 else f"{name} ({number})" for number in count(1))
            return self.save(make(next(one for one in names if self.find(one) is None)))

    def remove(self, key: str) -> str:
        """Moves it to a hidden folder. Returns what `restore` and `erase` take."""
        with self._writing, writing_to(self._shared, "--data-dir"):
            path = self._changeable(key, "delete")
            (kept := path.parent / ".deleted" / str(time.time_ns())).mkdir(parents=True)
            path.rename(kept / path.name)
        return kept.name

    def removed_since(self, moment: float) -> dict[str, str]:
        """The names of those that were removed since then, by what `restore` takes."""
        recent = [path for path in self._removed() if int(path.parent.name) >= moment * 1e9]
        records = {path.parent.name: self._read(path) for path in sorted(recent, key=lambda path: path.parent.name)}
        return {removal: one.name for removal, one in reversed(records.items()) if not isinstance(one, str)}

    def restore(self, removal: str) -> str:
        with self._writing, writing_to(self._shared, "--data-dir"):
            for path in self._removed():
                if path.parent.name == removal and not (home := path.parents[2] / path.name).exists():
                    return path.rename(home).stem
        raise NotFoundError(f"That {self._noun} cannot be brought back any more.")

    def erase(self, removal: str) -> None:
        """Of a shared one, an empty file stays, so that its id is not given to another."""
        with self._writing, writing_to(self._shared, "--data-dir"):
            for path in [path for path in self._removed() if path.parent.name == removal]:
                if path.parents[2] == self._shared:
                    (erased := path.parents[1] / "erased").mkdir(exist_ok=True)
                    (erased / path.name).touch()
                shutil.rmtree(path.parent)

    @property
    def _own(self) -> Path:
        name = acting().name
        digest = hashlib.sha256(name.encode()).hexdigest()[:12]  # names may differ in case alone
        return self._shared / "people" / f"{safe_file_name(name or 'key')[:40]}-{digest}"

    def _changeable(self, key: str, verb: str) -> Path:
        """Its file, if this person may do that to it."""
        self.get(key)
        if self.is_own(key):
            return self._own / f"{key}.json"
        require_admin(f"{verb} a {self._noun} that everyone shares")
        return self._shared / f"{key}.json"

    def _removed(self) -> Iterator[Path]:
        for folder in (self._own, self._shared) if acting().is_admin else (self._own,):
            yield from (path for path in folder.glob(".deleted/*/*.json") if path.parent.name.isdecimal())

    def _scan(self) -> dict[str, Record | str]:
        return self._scan_folder(self._shared) | self._scan_folder(self._own)

    def _scan_folder(self, folder: Path) -> dict[str, Record | str]:
        """Each record, or what is wrong with its file. A file is read again only if it has changed."""
        known, before = {}, self._known.get(folder, {})
        for path in folder.glob("[!.]*.json"):
            with suppress(OSError):
                fingerprint = (facts := path.stat()).st_ino, facts.st_size, facts.st_mtime_ns
                old = before.get(path)
                known[path] = old if old and old[0] == fingerprint else (fingerprint, self._read(path))
        self._known[folder] = known
        return {path.stem: record for path, (_, record) in known.items()}

    def _read(self, path: Path) -> Record | str:
        try:
            stored = read_object(path)
            if stored.pop("version", None) != _VERSION:
                raise BadFileError(f"{path.name} is from another app, or a newer Loadstone. Import it, or update.")
            return self._adapter.validate_python(stored)
        except ValidationError as error:
            problem = f"{path.name} is damaged: {first_problem(error)}. Correct it, or delete it."
        except LoadstoneError as error:
            problem = str(error)
        log.warning("In %s: %s", path.parent, problem)
        return problem


def first_problem(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
