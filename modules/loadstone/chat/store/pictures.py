"""Pictures, each stored once under its digest. One is erased with the last message or draft that uses it.

To use one, put `"pictures": [digest]` anywhere in a message's details or in a draft's file.
"""

import sqlite3

from loadstone.chat.store.database import Database
from loadstone.errors import NotFoundError
from loadstone.message import Image


class Pictures:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, image: Image, message_id: int) -> str:
        """For a reply that is being written, which uses it from now on. Returns its digest."""
        with self._database.transaction() as db:
            query = "INSERT OR IGNORE INTO picture_uses (digest, message_id) SELECT ?, id FROM messages WHERE id = ?"
            if db.execute(query, (image.digest, message_id)).rowcount:
                add_picture(db, image)
        return image.digest

    def get(self, digest: str) -> Image:
        with self._database.transaction() as db:
            row = db.execute("SELECT data FROM pictures WHERE digest = ?", (digest,)).fetchone()
        if row is None:
            raise NotFoundError("That picture is no longer kept. Edit its message to take it out.")
        return Image(row[0])

    def erase_unused(self) -> None:
        with self._database.transaction() as db:
            db.execute("DELETE FROM pictures WHERE digest NOT IN (SELECT digest FROM picture_uses)")


def add_picture(db: sqlite3.Connection, image: Image) -> str:
    """In the transaction that stores what uses it. Returns its digest."""
    db.execute("INSERT OR IGNORE INTO pictures (digest, data) VALUES (?, ?)", (image.digest, image.data))
    return image.digest
