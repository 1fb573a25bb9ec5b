"""One chat's tree of messages, inside a transaction. Its head is the last message of the branch on show."""

import json
import sqlite3
import time
from collections.abc import Mapping
from typing import Any

from loadstone.chat.records import Message, Status
from loadstone.errors import NotFoundError

_COLUMNS = """
    m.id, m.chat_id, m.parent_id, m.role, m.content, m.status, m.details,
    (SELECT group_concat(id) FROM messages WHERE chat_id = m.chat_id AND parent_id IS m.parent_id AND deleted IS NULL)
"""
_UPWARDS = """
    WITH RECURSIVE path (id, parent_id, height) AS (
        SELECT id, parent_id, 0 FROM messages WHERE id = ?
        UNION ALL SELECT m.id, m.parent_id, height + 1 FROM path JOIN messages m ON m.id = path.parent_id LIMIT ?
    )
"""


def find_message(db: sqlite3.Connection, message_id: int) -> Message | None:
    row = db.execute(f"SELECT {_COLUMNS} FROM messages m WHERE id = ? AND deleted IS NULL", (message_id,)).fetchone()
    return _message(row) if row else None


class Tree:
    def __init__(self, db: sqlite3.Connection, chat_id: str) -> None:
        row = db.execute("SELECT head_id FROM chats WHERE id = ? AND deleted IS NULL", (chat_id,)).fetchone()
        if row is None:
            raise NotFoundError("This chat has been deleted. Start a new chat to go on.")
        self.db, self.chat_id = db, chat_id
        self.head: int | None = row[0]

    def get(self, message_id: int) -> Message:
        if (message := find_message(self.db, message_id)) is None or message.chat_id != self.chat_id:
            raise NotFoundError("That message is no longer in this chat.")
        return message

    def path(self, end: int | None, most: int = -1) -> list[Message]:
        """The messages that lead to this one, or the last few of them."""
        query = f"{_UPWARDS} SELECT {_COLUMNS} FROM path JOIN messages m USING (id) ORDER BY height DESC"
        return [_message(row) for row in self.db.execute(query, (end, most))]

    def height(self, message_id: int) -> int | None:
        """How many messages follow it, if it is on show."""
        query = f"{_UPWARDS} SELECT height FROM path WHERE id = ?"
        return next((height for (height,) in self.db.execute(query, (self.head, -1, message_id))), None)

    def add(
        self, parent_id: int | None, role: str, content: str, status: Status = "done",
        details: Mapping[str, Any] | None = None,
    ) -> int:  # fmt: skip
        """The head stays where it is."""
        added = self.db.execute(
            "INSERT INTO messages (chat_id, parent_id, role, content, status, details, created) "
            "VALUES (?, ?, ?, ?, ?, ?, ?)",
            (self.chat_id, parent_id, role, content, status, json.dumps(details or {}), time.time()),
        ).lastrowid
        assert added is not None
        return added

    def move_head(self, head: int | None, *, touched: bool = False, comparing: bool = False) -> None:
        self.head = head
        self.db.execute(
            "UPDATE chats SET head_id = ?, comparing = ?, updated = coalesce(?, updated) WHERE id = ?",
            (head, comparing, time.time() if touched else None, self.chat_id),
        )

    def show(self, message_id: int | None) -> None:
        """The branch through this message, down to its newest end."""
        query = "SELECT max(id) FROM messages WHERE chat_id = ? AND parent_id IS ? AND deleted IS NULL"
        while (child := self.db.execute(query, (self.chat_id, message_id)).fetchone()[0]) is not None:
            message_id = child
        self.move_head(message_id)

    def rewrite(self, old: Message, content: str, details: Mapping[str, Any]) -> None:
        """The new text takes the old one's place before what follows. The old one stays, as a version."""
        new = self.add(old.parent_id, old.role, content, "done", details)
        self._adopt(old.id, new)
        self.move_head(new if self.head == old.id else self.head, touched=True)

    def delete(self, message: Message) -> bool:
        """One of several versions goes with all that follows it. Any other goes alone: then this returns True."""
        was_shown, alone = self.height(message.id) is not None, len(message.versions) == 1
        if alone:
            self._adopt(message.id, message.parent_id)
        self.db.execute(
            """
            WITH RECURSIVE below (id) AS (
                VALUES (?1) UNION ALL
                SELECT m.id FROM below JOIN messages m ON m.chat_id = ?2 AND m.parent_id = below.id AND deleted IS NULL
            ) UPDATE messages SET deleted = ?3 WHERE id IN below
            """,
            (message.id, self.chat_id, time.time()),
        )
        if was_shown and (not alone or self.head == message.id):
            self.show(message.parent_id)
        return alone

    def restore(self, message_id: int, *, alone: bool) -> None:
        query = "SELECT parent_id, deleted FROM messages WHERE id = ? AND chat_id = ? AND deleted IS NOT NULL"
        row = self.db.execute(query, (message_id, self.chat_id)).fetchone()
        if row is None or not (row[0] is None or find_message(self.db, row[0])):
            raise NotFoundError("That message cannot be brought back any more.")
        if alone:
            self._adopt(row[0], message_id)
        self.db.execute("UPDATE messages SET deleted = NULL WHERE chat_id = ? AND deleted = ?", (self.chat_id, row[1]))
        if self.height(message_id) is None:
            self.show(message_id)

    def _adopt(self, old_parent: int | None, new_parent: int | None) -> None:
        self.db.execute(
            "UPDATE messages SET parent_id = ? WHERE chat_id = ? AND parent_id IS ? AND deleted IS NULL",
            (new_parent, self.chat_id, old_parent),
        )


def _message(row: tuple[Any, ...]) -> Message:
    versions = tuple(sorted(map(int, row[7].split(","))))
    return Message(row[0], row[1], row[2], row[3], row[4], row[5], json.loads(row[6]), versions)
