"""One chat's tree of messages, inside a transaction. Its head is the last message of the branch on show."""

import json
import sqlite3
import time
from collections.abc import Mapping
from typing import Any

from loadstone.chat.store.records import Status, StoredMessage
from loadstone.errors import NotFoundError

_COLUMNS = """
    m.id, m.chat_id, m.parent_id, m.role, m.content, m.status, m.details,
    (SELECT group_concat(id) FROM messages WHERE chat_id = m.chat_id AND parent_id IS m.parent_id AND deleted IS NULL),
    m.origin_id
"""
_UPWARDS = """
    WITH RECURSIVE path (id, parent_id, height) AS (
        SELECT id, parent_id, 0 FROM messages WHERE id = ?1
        UNION ALL SELECT m.id, m.parent_id, height + 1 FROM path JOIN messages m ON m.id = path.parent_id LIMIT ?2
    )
"""
# Ranks each message of a branch above its other versions, where it is not so already.
_REMEMBER = f"""
    {_UPWARDS} UPDATE messages AS m
    SET shown_rank = 1 + (SELECT max(shown_rank) FROM messages WHERE chat_id = m.chat_id AND parent_id IS m.parent_id)
    WHERE id IN (SELECT id FROM path) AND EXISTS (
        SELECT 1 FROM messages WHERE chat_id = m.chat_id AND parent_id IS m.parent_id AND id != m.id
            AND (shown_rank, id) > (m.shown_rank, m.id)
    )
"""
# Copies the last ?2 messages up to ?1, to follow the newest message, ?3. In one statement, as the search index is
# written out after each.
_COPY = f"""
    {_UPWARDS} INSERT INTO messages (id, parent_id, origin_id, chat_id, role, content, status, details, created)
    SELECT ?3 + ?2 - height, ?3 + ?2 - height - 1, coalesce(origin_id, id), chat_id, role, content,
        CASE status WHEN 'streaming' THEN 'interrupted' ELSE status END, details, created
    FROM path JOIN messages USING (id) ORDER BY height DESC
"""


def find_message(db: sqlite3.Connection, message_id: int) -> StoredMessage | None:
    row = db.execute(f"SELECT {_COLUMNS} FROM messages m WHERE id = ? AND deleted IS NULL", (message_id,)).fetchone()
    return _message(row) if row else None


class Tree:
    def __init__(self, db: sqlite3.Connection, chat_id: str) -> None:
        row = db.execute("SELECT head_id FROM chats WHERE id = ? AND deleted IS NULL", (chat_id,)).fetchone()
        if row is None:
            raise NotFoundError("This chat has been deleted. Start a new chat to go on.")
        self.db, self.chat_id = db, chat_id
        self.head: int | None = row[0]

    def get(self, message_id: int) -> StoredMessage:
        if (message := find_message(self.db, message_id)) is None or message.chat_id != self.chat_id:
            raise NotFoundError("That message is no longer in this chat.")
        return message

    def path(self, end: int | None, most: int = -1) -> list[StoredMessage]:
        """The messages that lead to this one, or the last few of them."""
        query = f"{_UPWARDS} SELECT {_COLUMNS} FROM path JOIN messages m USING (id) ORDER BY height DESC"
        return [_message(row) for row in self.db.execute(query, (end, most))]

    def height(self, message_id: int) -> int | None:
        """How many messages follow it, if it is on show."""
        query = f"{_UPWARDS} SELECT height FROM path WHERE id = ?3"
        return next((height for (height,) in self.db.execute(query, (self.head, -1, message_id))), None)

    def shown_copy(self, message_id: int) -> int | None:
        """The id of this message or of a copy of it, whichever is on show."""
        origin = self.get(message_id).origin_id or message_id
        query = f"{_UPWARDS} SELECT id FROM path WHERE id = ?3 OR id IN (SELECT id FROM messages WHERE origin_id = ?3)"
        return next((shown for (shown,) in self.db.execute(query, (self.head, -1, origin))), None)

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
        self._remember_branch()
        self.head = head
        self.db.execute(
            "UPDATE chats SET head_id = ?, comparing = ?, updated = coalesce(?, updated) WHERE id = ?",
            (head, comparing, time.time() if touched else None, self.chat_id),
        )

    def show(self, message_id: int | None) -> None:
        """The branch through this message, as it was last left. Where it never was on show, the newest."""
        self.move_head([message_id, *self._following(message_id)][-1])

    def rewrite(self, old: StoredMessage, content: str, details: Mapping[str, Any]) -> None:
        """A new version, followed by a copy of what follows the old one. From then on, each has its own branch."""
        following = self._following(old.id)
        new = self.add(old.parent_id, old.role, content, "done", details)
        if following:
            self.db.execute(_COPY, (following[-1], len(following), new))
        self.move_head(new + len(following), touched=True)

    def delete(self, message: StoredMessage) -> bool:
        """One of several versions goes with all that follows it. Any other goes alone: then this returns True."""
        was_shown, alone = self.height(message.id) is not None, len(message.versions) == 1
        if alone:
            self._adopt(message.id, message.parent_id)
        self.db.execute(
            """
            WITH RECURSIVE below (id) AS (
                VALUES (?1) UNION ALL
                SELECT m.id FROM below JOIN messages m ON m.chat_id = ?2 AND m.parent_id = below.id AND deleted IS NULL
            ) UPDATE messages SET deleted = ?3, deleted_alone = ?4 WHERE id IN below
            """,
            (message.id, self.chat_id, time.time(), alone),
        )
        if was_shown and (not alone or self.head == message.id):
            self.show(message.parent_id)
        return alone

    def restore(self, message_id: int) -> None:
        """Undoes `delete`, and shows the message."""
        query = "SELECT parent_id, deleted, deleted_alone FROM messages WHERE id = ? AND chat_id = ? AND deleted"
        if (row := self.db.execute(query, (message_id, self.chat_id)).fetchone()) is None:
            raise NotFoundError("That message is back already, or was deleted more than a day ago.")
        parent_id, deleted, alone = row
        if parent_id is not None and not find_message(self.db, parent_id):
            raise NotFoundError("The message before that one has been deleted too. Restore it first.")
        if alone:
            self._adopt(parent_id, message_id)
        self.db.execute("UPDATE messages SET deleted = NULL WHERE chat_id = ? AND deleted = ?", (self.chat_id, deleted))
        if self.height(message_id) is None:
            self.show(message_id)

    def _remember_branch(self) -> None:
        """So that `show` comes back to the branch that is on show now."""
        self.db.execute(_REMEMBER, (self.head, -1))

    def _following(self, message_id: int | None) -> list[int]:
        self._remember_branch()
        query = """
            SELECT id FROM messages WHERE chat_id = ? AND parent_id IS ? AND deleted IS NULL
            ORDER BY shown_rank DESC, id DESC LIMIT 1
        """
        ids = []
        while row := self.db.execute(query, (self.chat_id, message_id)).fetchone():
            (message_id,) = row
            ids.append(row[0])
        return ids

    def _adopt(self, old_parent: int | None, new_parent: int | None) -> None:
        self.db.execute(
            "UPDATE messages SET parent_id = ? WHERE chat_id = ? AND parent_id IS ? AND deleted IS NULL",
            (new_parent, self.chat_id, old_parent),
        )


def _message(row: tuple[Any, ...]) -> StoredMessage:
    versions = tuple(sorted(map(int, row[7].split(","))))
    return StoredMessage(row[0], row[1], row[2], row[3], row[4], row[5], json.loads(row[6]), versions, row[8])
