"""Files that are attached to a message that has not been sent yet. The browser's draft holds only their ids."""

import json
import time
import uuid
from collections.abc import Iterable
from dataclasses import asdict

from loadstone.chat.store.database import Database
from loadstone.chat.store.pictures import add_picture
from loadstone.chat.store.records import Attachment
from loadstone.errors import LoadstoneError
from loadstone.message import Image

_KEPT_SECONDS = 30 * 24 * 3600  # as long as ui/static/drafts.js keeps a draft


class DraftFiles:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, file: Attachment, images: Iterable[Image] = ()) -> str:
        """With the pictures that it names. Returns its id."""
        file_id = uuid.uuid4().hex
        with self._database.transaction() as db:
            db.execute("INSERT INTO draft_files VALUES (?, ?, ?)", (file_id, time.time(), json.dumps(asdict(file))))
            for image in images:
                add_picture(db, image)
        return file_id

    def update(self, file_id: str, file: Attachment) -> None:
        """Its pictures must be the same."""
        with self._database.transaction() as db:
            db.execute("UPDATE draft_files SET file = ? WHERE id = ?", (json.dumps(asdict(file)), file_id))

    def get(self, file_id: str | None, name: str) -> Attachment:
        if not file_id:
            raise LoadstoneError(f"{name} is still being read. Wait for it, or remove it.")
        with self._database.transaction() as db:
            row = db.execute("SELECT file FROM draft_files WHERE id = ?", (file_id,)).fetchone()
        if row is None:
            raise LoadstoneError(f"{name} is no longer kept. Remove it, and attach it again.")
        return Attachment(**json.loads(row[0]))

    def remove(self, file_ids: Iterable[str]) -> None:
        with self._database.transaction() as db:
            db.executemany("DELETE FROM draft_files WHERE id = ?", [(one,) for one in file_ids])

    def erase_expired(self) -> None:
        with self._database.transaction() as db:
            db.execute("DELETE FROM draft_files WHERE created < ?", (time.time() - _KEPT_SECONDS,))
