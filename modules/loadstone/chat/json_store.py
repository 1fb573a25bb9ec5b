"""A folder of small named records, such as presets. A name is kept inside its file, and never used as a path."""

import json
import logging
import threading
import time
from collections.abc import Callable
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
    """A record's id is its file's stem, which stays when the record is renamed."""

    def __init__(self, folder: Path, kind: type[Record]) -> None:
        self._folder, self._adapter, self._noun = folder, TypeAdapter(kind), kind.__name__.lower()
        self._known: dict[Path, tuple[object, Record | str]] = {}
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
        return next((key for key, one in self.all().items() if one.name.casefold() == name.strip().casefold()), None)

    def require(self, name: str) -> str:
        if (key := self.find(name)) is None:
            names = format_names([one.name for one in self.all().values()]) or "none yet"
            raise NotFoundError(f"There is no {self._noun} named '{name}'. There are: {names}.")
        return key

    def save(self, record: Record, key: str | None = None) -> str:
        """In the place of the record with that id, or else as a new one. Returns its id."""
        require_admin(f"save a {self._noun}, as everyone shares them")
        if not 0 < len(record.name.strip()) <= _LONGEST_NAME:
            raise LoadstoneError(f"Give the {self._noun} a name, of at most {_LONGEST_NAME} characters.")
        data = self.as_file(record)
        with self._writing, writing_to(self._folder, "--data-dir"):
            if self.find(record.name) not in (None, key):
                raise LoadstoneError(f"There is a {self._noun} named {record.name} already. Choose another name.")
            if key in self.all():
                with written_aside(self._folder / f"{key}.json") as aside:
                    aside.write_bytes(data)
                return str(key)
            # A chat may still name a deleted record, and must not be given a stranger in its place.
            taken = {path.stem.casefold() for path in self._folder.rglob("*.json")}
            stem = safe_file_name(record.name)
            keys = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
            return next(k for k in keys if k.casefold() not in taken and write_new(self._folder / f"{k}.json", data))

    def as_file(self, record: Record) -> bytes:
        return json.dumps({"version": _VERSION, **self._adapter.dump_python(record)}, indent=2).encode()

    def add(self, name: str, make: Callable[[str], Record]) -> str:
        """Under that name, with a number if it is taken."""
        with self._writing:
            name = " ".join(name.split())[: _LONGEST_NAME - 10]
            names = (name if number == 1 else f"{name} ({number})" for number in count(1))
            return self.save(make(next(one for one in names if self.find(one) is None)))

    def remove(self, key: str) -> str:
        """Moves it to a hidden folder. Returns what `restore` takes."""
        require_admin(f"delete a {self._noun}")
        self.get(key)
        with self._writing, writing_to(self._folder, "--data-dir"):
            (kept := self._folder / ".deleted" / str(time.time_ns())).mkdir(parents=True)
            (self._folder / f"{key}.json").rename(kept / f"{key}.json")
        return kept.name

    def removed_since(self, moment: float) -> dict[str, str]:
        """The names of those that were removed since then, by what `restore` takes. Only administrators have any."""
        paths = self._folder.glob(".deleted/*/*.json") if acting().is_admin else ()
        recent = [path for path in paths if path.parent.name.isdecimal() and int(path.parent.name) >= moment * 1e9]
        records = {path.parent.name: self._read(path) for path in sorted(recent, reverse=True)}
        return {removal: record.name for removal, record in records.items() if not isinstance(record, str)}

    def restore(self, removal: str) -> str:
        require_admin(f"bring back a {self._noun}")
        with self._writing, writing_to(self._folder, "--data-dir"):
            for path in self._folder.glob(".deleted/*/*.json"):
                if path.parent.name == removal and not (self._folder / path.name).exists():
                    return path.rename(self._folder / path.name).stem
        raise NotFoundError(f"That {self._noun} cannot be brought back any more.")

    def _scan(self) -> dict[str, Record | str]:
        """Each record, or what is wrong with its file. A file is read again only if it has changed."""
        known = {}
        for path in self._folder.glob("[!.]*.json"):
            with suppress(OSError):
                fingerprint = (facts := path.stat()).st_ino, facts.st_size, facts.st_mtime_ns
                old = self._known.get(path)
                known[path] = old if old and old[0] == fingerprint else (fingerprint, self._read(path))
        self._known = known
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
        log.warning("In %s: %s", self._folder, problem)
        return problem


def first_problem(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
