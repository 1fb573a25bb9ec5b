"""The SQLite file: its schema, its version, and transactions on it."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from loadstone.errors import LoadstoneError

# Entry n takes the schema from version n to n + 1. Released entries never change.
_MIGRATIONS = (
    """
    CREATE TABLE chats (
        id TEXT PRIMARY KEY,
        title TEXT NOT NULL,
        settings TEXT NOT NULL,
        head_id INTEGER,  -- the last message of the branch on show
        created REAL NOT NULL,
        updated REAL NOT NULL
    );
    CREATE INDEX chats_by_update ON chats (updated);
    CREATE TABLE messages (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        chat_id TEXT NOT NULL REFERENCES chats (id) ON DELETE CASCADE,
        parent_id INTEGER,
        role TEXT NOT NULL,
        content TEXT NOT NULL,
        status TEXT NOT NULL,
        details TEXT NOT NULL,
        created REAL NOT NULL
    );
    CREATE INDEX messages_by_chat ON messages (chat_id);
    CREATE INDEX messages_streaming ON messages (status) WHERE status = 'streaming';
    """,
    "",  # a chat's settings may now hold strength, blend_with, blend and stacked, which version 1 could not read
)


class StorageError(LoadstoneError):
    status = 500
    code = "storage_failed"


class Database:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()  # one transaction at a time on the one connection
        with self._explained():
            self._connection = sqlite3.connect(path, check_same_thread=False, timeout=10)
            (version,) = self._connection.execute("PRAGMA user_version").fetchone()
            if version > len(_MIGRATIONS):
                raise StorageError(f"{path} was written by a newer Loadstone. Update this one.")
            self._connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA foreign_keys=ON;")
            for number, script in enumerate(_MIGRATIONS[version:], version + 1):
                self._connection.executescript(f"BEGIN; {script} PRAGMA user_version={number}; COMMIT;")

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
            raise StorageError(
                f"The chat database {self._path} cannot be used: {error}. Check that the disk has room and is "
                "writable. If the file is damaged, move it aside, and a new one is made."
            ) from None
