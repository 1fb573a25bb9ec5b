"""Moves one chat database's content into another."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

from loadstone.chat.store.database import Database
from loadstone.chat.store.schema import KEYED_TABLES

# Each table, with its columns that hold a message's id. Both databases count those from 1.
_MESSAGE_IDS = {"chats": ("head_id",), "messages": ("id", "parent_id", "origin_id"), "traces": ("message_id",)}


def merge_databases(source: Path, target: Path) -> None:
    """The source, if there is one, is then kept under another name. After a crash, it can be done again."""
    if not source.exists():
        return
    Database(source).close()  # brings it to the same version
    with closing(Database(target)) as database, database.transaction() as db:
        db.execute("ATTACH ? AS source", (str(source),))
        db.execute("CREATE TEMP TABLE moving AS SELECT id FROM source.chats EXCEPT SELECT id FROM main.chats")
        (offset,) = db.execute("SELECT coalesce(max(id), 0) FROM main.messages").fetchone()
        _copy(db, "chats", "id IN moving", offset)
        _copy(db, "messages", "chat_id IN moving", offset)
        _copy(db, "traces", "message_id IN (SELECT id FROM source.messages WHERE chat_id IN moving)", offset)
        db.execute(
            "INSERT INTO main.notebook (text, writer, undone, notebook_id) SELECT text, writer, undone, notebook_id "
            "FROM source.notebook WHERE notebook_id NOT IN (SELECT id FROM main.notebooks) ORDER BY id"
        )
        for table in KEYED_TABLES:  # where both have a row, the target's stays
            db.execute(f"INSERT OR IGNORE INTO main.{table} SELECT * FROM source.{table}")
    source.rename(source.with_suffix(f".merged-{time.time_ns()}"))


def _copy(db: sqlite3.Connection, table: str, condition: str, offset: int) -> None:
    columns = [row[1] for row in db.execute(f"PRAGMA main.table_info({table})")]
    values = [f"{name} + {offset}" if name in _MESSAGE_IDS[table] else name for name in columns]
    db.execute(
        f"INSERT INTO main.{table} ({', '.join(columns)}) "
        f"SELECT {', '.join(values)} FROM source.{table} WHERE {condition} ORDER BY rowid"
    )
