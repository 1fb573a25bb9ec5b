"""What a person has chosen once for all of their chats, by name."""

import json
import sqlite3
from typing import Any

from loadstone.chat.store.database import Database


class Preferences:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, name: str, default: Any = None) -> Any:
        with self._database.transaction() as db:
            return read_preference(db, name, default)

    def set(self, name: str, value: object) -> None:
        with self._database.transaction() as db:
            write_preference(db, name, value)


def read_preference(db: sqlite3.Connection, name: str, default: Any = None) -> Any:
    row = db.execute("SELECT value FROM preferences WHERE name = ?", (name,)).fetchone()
    return json.loads(row[0]) if row else default


def write_preference(db: sqlite3.Connection, name: str, value: object) -> None:
    db.execute("INSERT OR REPLACE INTO preferences VALUES (?, ?)", (name, json.dumps(value)))
