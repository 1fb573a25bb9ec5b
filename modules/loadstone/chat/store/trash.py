"""What has been deleted. It can be brought back for a day, unless it is erased sooner."""

import sqlite3
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from loadstone.chat.store.database import Database, StorageError
from loadstone.errors import NotFoundError

KEPT_SECONDS = 24 * 3600
_EXCERPT = 200  # characters
_LONG_AGO = 1  # as a time of deletion, it has a row erased with those that have expired

Kind = Literal["chat", "message", "project", "document", "notebook"]
_TABLES: dict[Kind, str] = {
    "chat": "chats",
    "message": "messages",
    "project": "projects",
    "document": "project_documents",
    "notebook": "notebooks",
}
# A version is deleted with all that follows it, at one time. Only the first of those messages is listed.
_DELETED = f"""
    SELECT deleted, 'chat', id, title, '', '' FROM chats WHERE deleted >= :since
    UNION ALL SELECT deleted, 'project', id, name, '', '' FROM projects WHERE deleted >= :since
    UNION ALL SELECT deleted, 'notebook', id, title, '', '' FROM notebooks WHERE deleted >= :since
    UNION ALL
    SELECT d.deleted, 'document', d.id, d.name, p.id, p.name
    FROM project_documents d CROSS JOIN projects p ON p.id = d.project_id
    WHERE d.deleted >= :since AND p.deleted IS NULL
    UNION ALL
    SELECT m.deleted, 'message', CAST(m.id AS TEXT), substr(m.content, 1, {_EXCERPT}), c.id, c.title
    FROM messages m CROSS JOIN chats c ON c.id = m.chat_id
    WHERE m.deleted >= :since AND c.deleted IS NULL
        AND NOT EXISTS (SELECT 1 FROM messages WHERE id = m.parent_id AND deleted = m.deleted)
"""
# Copies of a message share its trace. When its holder is erased, it passes to one that stays.
_PASS_TRACES_ON = """
    UPDATE OR IGNORE traces SET message_id = coalesce((
        SELECT max(copy.id) FROM messages holder JOIN messages copy
            ON copy.origin_id = coalesce(holder.origin_id, holder.id)
        WHERE holder.id = traces.message_id AND (copy.deleted IS NULL OR copy.deleted >= :since)
    ), message_id)
    WHERE message_id IN (SELECT id FROM messages WHERE deleted < :since)
"""
_BELOW = """
    WITH RECURSIVE below (id) AS (
        VALUES (:top) UNION ALL SELECT m.id FROM below JOIN messages m ON m.chat_id = :chat AND m.parent_id IS below.id
    )
"""


@dataclass(frozen=True)
class Deleted:
    at: float
    kind: Kind
    id: str
    name: str  # of a message, its first words
    holder_id: str  # a message's chat, or a document's project
    holder_name: str

    @property
    def seconds_left(self) -> float:
        return self.at + KEPT_SECONDS - time.time()


def recently_deleted(database: Database, most: int = -1) -> list[Deleted]:
    """What can still be brought back, the latest first. What cannot is erased on the way."""
    values = {"since": time.time() - KEPT_SECONDS, "most": most}
    expired = " UNION ALL ".join(f"SELECT 1 FROM {table} WHERE deleted < :since" for table in _TABLES.values())
    with suppress(StorageError), database.transaction() as db:  # the chats can still be read on a full disk
        if db.execute(f"{expired} LIMIT 1", values).fetchone():
            erase_expired(db)
    with database.transaction() as db:
        return [Deleted(*row) for row in db.execute(f"{_DELETED} ORDER BY 1 DESC LIMIT :most", values)]


def restore_notebook(database: Database, notebook_id: str) -> None:
    with database.transaction() as db:
        if not db.execute("UPDATE notebooks SET deleted = NULL WHERE id = ?", (notebook_id,)).rowcount:
            raise NotFoundError("That notebook has been erased, and cannot be brought back.")


def erase_now(database: Database, wanted: Iterable[tuple[Kind, str]]) -> None:
    """Leaves nothing of them in the database's files. One that has been restored meanwhile stays."""
    with database.transaction() as db:
        for kind, key in wanted:
            if kind == "message":
                _expire_message(db, key)
            else:
                db.execute(f"UPDATE {_TABLES[kind]} SET deleted = {_LONG_AGO} WHERE id = ? AND deleted", (key,))
        erase_expired(db)
        for index in ("title_words", "message_words"):  # or else they would only note that the words have gone
            db.execute(f"INSERT INTO {index} ({index}) VALUES ('optimize')")
    with database.transaction() as db:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def erase_expired(db: sqlite3.Connection) -> None:
    values = {"since": time.time() - KEPT_SECONDS}
    db.execute(_PASS_TRACES_ON, values)
    for table in _TABLES.values():
        db.execute(f"DELETE FROM {table} WHERE deleted < :since", values)


def _expire_message(db: sqlite3.Connection, message_id: str) -> None:
    query = "SELECT id, chat_id, parent_id, deleted, deleted_alone FROM messages WHERE id = ? AND deleted"
    if (row := db.execute(query, (message_id,)).fetchone()) is None:
        return
    own_id, chat_id, parent_id, deleted, alone = row
    if alone:
        # What followed it stays, but the prompts of those replies hold its words.
        db.execute(
            f"{_BELOW} DELETE FROM traces WHERE message_id IN "
            "(SELECT id FROM below JOIN messages USING (id) WHERE id IS NOT :top AND created <= :deleted)",
            {"top": parent_id, "chat": chat_id, "deleted": deleted},
        )
        db.execute(
            "UPDATE messages SET parent_id = ? WHERE chat_id = ? AND parent_id = ?", (parent_id, chat_id, own_id)
        )
    db.execute(
        f"{_BELOW} UPDATE messages SET deleted = {_LONG_AGO} WHERE id IN below AND deleted",
        {"top": own_id, "chat": chat_id},
    )
