"""A worker's files in the cache. Each is a zip, so every part has a checksum, and a damaged one is only a miss."""

import hashlib
import json
import os
import secrets
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from loadstone.engine.disk.folders import PrefixFolders, erase, is_kept
from loadstone.engine.runtime import Adapter, Snapshot, Swapping

_VERSION = 1
_HEADER, _STATE = "header.json", "state"


@dataclass(frozen=True)
class DiskCache:
    """What a worker is told of it."""

    folders: PrefixFolders
    model: str  # changes with anything that changes what the model computes
    spare_bytes: int  # of RAM, for one text on its way


@dataclass(frozen=True, eq=False)
class Stored:
    path: Path
    keys: list[int]
    owner: str
    checkpoints: tuple[int, ...]  # their lengths


class PrefixStore:
    def __init__(self, cache: DiskCache, runtime: Swapping, build: str) -> None:
        self._cache, self._runtime, self._build = cache, runtime, build
        self.use_adapter(None)

    def use_adapter(self, adapter: Adapter | None) -> None:
        subject = _VERSION, self._cache.model, self._build, adapter and (adapter.fingerprint, adapter.scale)
        self._name = hashlib.sha256(repr(subject).encode()).hexdigest()[:32]
        self._known: dict[Path, list[Stored]] = {}  # by the person's folder, the oldest first

    def beside(self, folder: Path) -> list[Stored]:
        """All of this model's that belong to the same person as that folder."""
        if (own := folder.parent) not in self._known:
            self._known[own] = [one for _, one in sorted(self._headers(own), key=lambda pair: pair[0])]
        return self._known[own]

    def texts_beside(self, folder: Path) -> list[tuple[Path, Sequence[int]]]:
        return [(one.path.parent, one.keys) for one in self.beside(folder)]

    def has_room(self, size: int) -> bool:
        return size <= self._cache.spare_bytes and self._cache.folders.make_room(size)

    def read(self, stored: Stored, checkpoint: int) -> tuple[Snapshot, Snapshot | None] | None:
        """Its state, and its checkpoint of that length if there is one."""
        try:
            if stored.path.stat().st_size > self._cache.spare_bytes:
                return None
            with zipfile.ZipFile(stored.path) as archive:
                state = self._runtime.from_bytes(archive.read(_STATE))
                is_wanted = checkpoint in stored.checkpoints
                found = state, self._runtime.from_bytes(archive.read(str(checkpoint))) if is_wanted else None
            os.utime(stored.path)
        except Exception:  # damage can take any form
            self.remove(stored)
            return None
        return found

    def write(
        self, folder: Path, keys: list[int], owner: str, state: Snapshot, checkpoints: Mapping[int, Snapshot]
    ) -> bool:
        known, path = self.beside(folder), folder / f"{self._name}-{secrets.token_hex(4)}.zip"
        header = {"version": _VERSION, "model": self._name, "owner": owner, "keys": keys, "checkpoints": [*checkpoints]}
        aside = path.with_suffix(".tmp")
        try:
            with open(aside, "xb", opener=_private) as file, zipfile.ZipFile(file, "w") as archive:
                archive.writestr(_HEADER, json.dumps(header))
                for name, snapshot in {_STATE: state, **{str(at): one for at, one in checkpoints.items()}}.items():
                    with archive.open(name, "w", force_zip64=True) as member:
                        self._runtime.write_bytes(snapshot, member)
            aside.replace(path)
        except Exception:  # a full disk, an erased chat, or a model's own kind of cache: none should cost a reply
            with suppress(OSError):
                aside.unlink()
            return False
        finally:
            if not is_kept(folder):
                erase(folder)
        known.append(Stored(path, list(keys), owner, tuple(checkpoints)))
        return True

    def remove(self, stored: Stored) -> None:
        self.beside(stored.path.parent).remove(stored)
        with suppress(OSError):
            stored.path.unlink()

    def _headers(self, own: Path) -> Iterator[tuple[float, Stored]]:
        for path in own.glob(f"*/{self._name}-*.zip"):
            with suppress(Exception), zipfile.ZipFile(path) as archive:
                header = json.loads(archive.read(_HEADER))
                if (header["version"], header["model"]) == (_VERSION, self._name) and is_kept(path.parent):
                    yield path.stat().st_mtime, Stored(path, header["keys"], header["owner"], (*header["checkpoints"],))


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
