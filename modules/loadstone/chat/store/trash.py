"""Deleted chats and messages, which can be brought back for a day."""

import sqlite3
import time
from dataclasses import dataclass

from loadstone.chat.store.database import Database

KEPT_SECONDS = 24 * 3600
_EXCERPT = 200  # characters

# A version is deleted with all that follows it, at one time. Only the first of those messages is listed.
_DELETED = f"""
    SELECT deleted, id, title, NULL, '' FROM chats WHERE deleted >= :since
    UNION ALL
    SELECT m.deleted, c.id, c.title, m.id, substr(m.content, 1, {_EXCERPT})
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


@dataclass(frozen=True)
class Deleted:
    at: float
    chat_id: str
    title: str
    message_id: int | None  # None: the whole chat
    excerpt: str

    @property
    def seconds_left(self) -> float:
        return self.at + KEPT_SECONDS - time.time()


def recently_deleted(database: Database, most: int = -1) -> list[Deleted]:
    """What can still be brought back, the latest first."""
    values = {"since": time.time() - KEPT_SECONDS, "most": most}
    with database.transaction() as db:
        return [Deleted(*row) for row in db.execute(f"{_DELETED} ORDER BY 1 DESC LIMIT :most", values)]


def erase_expired(db: sqlite3.Connection) -> None:
    values = {"since": time.time() - KEPT_SECONDS}
    db.execute("DELETE FROM chats WHERE deleted < :since", values)
    db.execute(_PASS_TRACES_ON, values)
    db.execute("DELETE FROM messages WHERE deleted < :since", values)
