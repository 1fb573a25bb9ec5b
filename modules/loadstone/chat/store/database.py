"""The SQLite file: its version, and transactions on it."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from loadstone.chat.store.schema import MIGRATIONS, digests, spaced
from loadstone.errors import LoadstoneError


class StorageError(LoadstoneError):
    status = 500
    code = "storage_failed"


class DamagedError(StorageError):
    pass


def damage_mark(path: Path) -> Path:
    """Tells the next start of damage that was met on the way. Looking for it there would take too long."""
    return path.with_name(f".{path.name}.damaged")


class Database:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()  # one transaction at a time on the one connection
        with self._explained(), ExitStack() as unless_opened:
            self._connection = sqlite3.connect(path, check_same_thread=False, timeout=10)
            unless_opened.callback(self._connection.close)
            self._connection.create_function("spaced", 1, spaced, deterministic=True)
            self._connection.create_function("digests", 1, digests, deterministic=True)
            (version,) = self._connection.execute("PRAGMA user_version").fetchone()
            if version > len(MIGRATIONS):
                raise StorageError(f"{path} was written by a newer Loadstone. Update this one.")
            self._connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA foreign_keys=ON;")
            self._connection.execute("PRAGMA secure_delete=ON")  # what is erased is overwritten
            for number, script in enumerate(MIGRATIONS[version:], version + 1):
                self._connection.executescript(f"BEGIN; {script} PRAGMA user_version={number}; COMMIT;")
            unless_opened.pop_all()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._explained(), self._connection:
            yield self._connection

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
                with suppress(OSError):
                    damage_mark(self.path).touch()
                raise DamagedError(
                    f"The chat database {self.path} is damaged ({error}). Start Loadstone's server again: it will "
                    "keep the file aside, and copy all that can be read into a new one."
                ) from None
            raise StorageError(
                f"The chat database {self.path} cannot be used: {error}. Check that the disk has room and is writable."
            ) from None
