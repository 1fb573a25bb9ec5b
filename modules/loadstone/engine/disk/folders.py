"""Where the files lie: a folder for each person, and in it one for each chat.

The web process makes and erases the folders, and workers only fill them. A folder's name is never used again, so what a
worker still holds of an erased one has nowhere to go.
"""

import hashlib
import secrets
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from loadstone.hardware.system import free_disk
from loadstone.units import GIB

API = "api"  # in the place of a chat, for requests that belong to none
_MARK = "kept"
_UNUSED_SECONDS = 14 * 24 * 3600
_LEFT_FREE = 4 * GIB


def is_kept(folder: Path) -> bool:
    return (folder / _MARK).exists()


@dataclass(frozen=True)
class PrefixFolders:
    root: Path
    most_bytes: int

    def folder(self, owner: str, chat: str) -> Path | None:
        """None if nothing can be kept."""
        own, name = self.root / _hashed(owner), _hashed(chat)
        with suppress(OSError):
            if self.most_bytes:
                folder = next(filter(is_kept, own.glob(f"{name}-*")), own / f"{name}-{secrets.token_hex(4)}")
                self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
                folder.mkdir(parents=True, exist_ok=True)
                (folder / _MARK).touch()
                return folder
        return None

    def erase_chat(self, chat: str) -> None:
        for folder in [*self.root.glob(f"*/{_hashed(chat)}-*")]:
            erase(folder)

    def erase_owner(self, owner: str) -> None:
        for folder in [*self.root.glob(f"{_hashed(owner)}/*")]:
            erase(folder)

    def make_room(self, size: int = 0) -> bool:
        """Drops what has long been unused, and then the least recently used. Returns whether `size` more will fit."""
        files, oldest = list[tuple[float, int, Path]](), time.time() - _UNUSED_SECONDS
        for folder in [*self.root.glob("*/*")]:
            with suppress(OSError):
                found = {path: path.stat() for path in folder.iterdir()}
                if folder / _MARK not in found or max(one.st_mtime for one in found.values()) < oldest:
                    erase(folder)
                else:
                    files += [(one.st_mtime, one.st_size, path) for path, one in found.items() if path.name != _MARK]
        used = sum(own for _, own, _ in files)
        room = min(self.most_bytes, used + free_disk(self.root) - _LEFT_FREE)
        if size > max(0, room):
            return False
        for last_used, own, path in sorted(files):
            if used + size > room or last_used < oldest:
                with suppress(OSError):
                    path.unlink()
                    used -= own
        return used + size <= room


def erase(folder: Path) -> None:
    """The mark goes first. A worker that is writing there looks for it afterwards, and clears up after itself."""
    with suppress(OSError):
        (folder / _MARK).unlink()
    shutil.rmtree(folder, ignore_errors=True)


def _hashed(name: str) -> str:
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:24]
