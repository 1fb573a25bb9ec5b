"""Opens the chats after a crash. A damaged database is kept aside, and what can be read of it is copied."""

import logging
import sqlite3
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from loadstone.chat.store.chats import ChatStore
from loadstone.chat.store.database import DamagedError, StorageError, damage_mark
from loadstone.chat.store.schema import KEYED_TABLES
from loadstone.units import format_number

log = logging.getLogger(__name__)

_TABLES = ("chats", "messages", "traces", "notebook", *KEYED_TABLES)
_MOST_GAP = 100_000  # unreadable rows on end


def open_mended(path: Path) -> tuple[ChatStore, str]:
    """With a notice, if it was damaged."""
    if not damage_mark(path).exists():
        store = None
        try:
            (store := ChatStore(path)).mark_interrupted()
            return store, ""
        except DamagedError:
            if store:
                store.close()
    aside = _set_aside(path)
    store = ChatStore(path)
    with suppress(sqlite3.Error), closing(sqlite3.connect(f"{aside.absolute().as_uri()}?mode=ro", uri=True)) as old:
        for table in _TABLES:
            _copy(old, store, table)
    _rejoin(store)
    store.mark_interrupted()
    saved = format_number(len(store.recent(-1)), "chat")
    log.warning(notice := f"The chat database was damaged, and is kept as {aside.name}. {saved} could be read from it.")
    return store, notice


def _set_aside(path: Path) -> Path:
    names = (f"{path.stem}.damaged-{datetime.now():%Y%m%d-%H%M%S}-{number}.db" for number in count(1))
    aside = next(one for one in map(path.with_name, names) if not one.exists())
    for suffix in ("-wal", "-shm", ""):
        with suppress(FileNotFoundError):
            Path(f"{path}{suffix}").rename(f"{aside}{suffix}")
    damage_mark(path).unlink(missing_ok=True)
    return aside


def _copy(old: sqlite3.Connection, store: ChatStore, table: str) -> None:
    with suppress(sqlite3.Error, StorageError), store.database.transaction() as db:
        columns = ", ".join(
            f'"{row[1]}"' for row in db.execute(f"PRAGMA table_info({table})") if _has(old, table, row[1])
        )
        if not columns:  # an older version had no such table
            return
        for row in _readable(old, f"SELECT rowid, {columns} FROM {table}"):
            with suppress(sqlite3.Error):  # such as a message whose chat is lost
                db.execute(f"INSERT INTO {table} ({columns}) VALUES ({', '.join('?' * len(row))})", row)


def _has(old: sqlite3.Connection, table: str, column: str) -> bool:
    return any(row[1] == column for row in old.execute(f"PRAGMA table_info({table})"))


def _readable(old: sqlite3.Connection, query: str) -> Iterator[tuple[Any, ...]]:
    """Steps over the pages that are damaged."""
    start, gap = 0, 0
    while gap < _MOST_GAP:
        try:
            # One at a time, as the library reads a row ahead, and would lose the last good one.
            if (row := old.execute(f"{query} WHERE rowid >= ? ORDER BY rowid LIMIT 1", (start,)).fetchone()) is None:
                return
        except sqlite3.Error:
            start, gap = start + 1, gap + 1
        else:
            start, gap = max(start, row[0]) + 1, 0
            yield row[1:]


def _rejoin(store: ChatStore) -> None:
    """A message whose parent is lost follows the one before it. A lost project or notebook is made anew."""
    latest = "(SELECT max(id) FROM messages other WHERE other.chat_id = {})"
    with store.database.transaction() as db:
        before = latest.format("messages.chat_id AND other.id < messages.id")
        db.execute(f"UPDATE messages SET parent_id = {before} WHERE parent_id NOT IN (SELECT id FROM messages)")
        db.execute(
            f"UPDATE chats SET head_id = {latest.format('chats.id')} WHERE head_id NOT IN (SELECT id FROM messages)"
        )
        db.execute(
            "INSERT OR IGNORE INTO projects (id, name, settings, created) SELECT project_id, 'Project', '{}', ? "
            "FROM (SELECT project_id FROM chats UNION SELECT project_id FROM project_documents) "
            "WHERE project_id IS NOT NULL",
            (time.time(),),
        )
        db.execute("UPDATE notebook SET notebook_id = ? WHERE notebook_id = ''", (uuid.uuid4().hex,))
        db.execute(
            "INSERT OR IGNORE INTO notebooks (id, title, created, updated) "
            "SELECT DISTINCT notebook_id, 'Notebook', ?1, ?1 FROM notebook",
            (time.time(),),
        )
