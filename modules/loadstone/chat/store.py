"""Chats, each a tree of messages. The server holds the only copy; a browser tab holds ids."""

import json
import sqlite3
import time
import uuid
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from loadstone.chat.database import Database
from loadstone.chat.records import Chat, ChatSettings, Message, Status
from loadstone.errors import NotFoundError

_TITLE_LENGTH = 60
_CHAT = "SELECT id, title, settings, updated FROM chats"
_MESSAGE = "SELECT id, chat_id, parent_id, role, content, status, details FROM messages"


class ChatStore:
    def __init__(self, path: Path) -> None:
        self._database = Database(path)

    def mark_interrupted(self) -> None:
        """For the server's start. A command that only reads the chats may run beside replies in progress."""
        with self._database.transaction() as db:
            db.execute("UPDATE messages SET status = 'interrupted' WHERE status = 'streaming'")

    def recent(self, count: int) -> list[Chat]:
        with self._database.transaction() as db:
            return [_chat(row) for row in db.execute(f"{_CHAT} ORDER BY updated DESC LIMIT ?", (count,))]

    def find(self, chat_id: str) -> Chat | None:
        with self._database.transaction() as db:
            row = db.execute(f"{_CHAT} WHERE id = ?", (chat_id,)).fetchone()
        return _chat(row) if row else None

    def create(self, first_message: str, settings: ChatSettings) -> Chat:
        title = " ".join(first_message[:1000].split())
        title = title if len(title) <= _TITLE_LENGTH else title[: _TITLE_LENGTH - 1].rstrip() + "…"
        chat = Chat(uuid.uuid4().hex, title, settings, time.time())
        with self._database.transaction() as db:
            db.execute(
                "INSERT INTO chats (id, title, settings, created, updated) VALUES (?, ?, ?, ?, ?)",
                (chat.id, title, json.dumps(asdict(settings)), chat.updated, chat.updated),
            )
        return chat

    def change_settings(self, chat_id: str, changes: Mapping[str, Any]) -> ChatSettings:
        """Only the named settings change, so a stale tab cannot undo what another has set."""
        with self._database.transaction() as db:
            stored = json.loads(_column(db, chat_id, "settings")) | dict(changes)
            if changes:
                db.execute("UPDATE chats SET settings = ? WHERE id = ?", (json.dumps(stored), chat_id))
        return ChatSettings(**stored)

    def delete(self, chat_id: str) -> None:
        with self._database.transaction() as db:
            db.execute("DELETE FROM chats WHERE id = ?", (chat_id,))

    def thread(self, chat_id: str) -> list[Message]:
        """The branch on show, from its first message to its last."""
        with self._database.transaction() as db:
            position = _column(db, chat_id, "head_id")
            messages, children = _tree(db, chat_id)
        thread = []
        while position is not None:
            message = messages[position]
            thread.append(replace(message, versions=tuple(children[message.parent_id])))
            position = message.parent_id
        return thread[::-1]

    def message(self, message_id: int) -> Message | None:
        with self._database.transaction() as db:
            row = db.execute(f"{_MESSAGE} WHERE id = ?", (message_id,)).fetchone()
            if row is None:
                return None
            query = "SELECT id FROM messages WHERE chat_id = ? AND parent_id IS ? ORDER BY id"
            return replace(_message(row), versions=tuple(number for (number,) in db.execute(query, row[1:3])))

    def add_exchange(self, chat_id: str, text: str) -> int:
        """Add the user's message to the end, with an empty reply to it. Returns the reply's id."""
        with self._database.transaction() as db:
            question = _add(db, chat_id, _column(db, chat_id, "head_id"), "user", text, "done")
            return _add(db, chat_id, question, "assistant", "", "streaming")

    def add_version(self, reply: Message) -> int:
        """Add an empty reply beside this one, which is kept. Returns the new one's id."""
        with self._database.transaction() as db:
            return _add(db, reply.chat_id, reply.parent_id, "assistant", "", "streaming")

    def save_reply(self, message_id: int, content: str, status: Status, details: Mapping[str, Any]) -> None:
        with self._database.transaction() as db:
            db.execute(
                "UPDATE messages SET content = ?, status = ?, details = ? WHERE id = ?",
                (content, status, json.dumps(details), message_id),
            )

    def show_branch(self, chat_id: str, message_id: int) -> None:
        """Show the branch through this message, down to its newest end."""
        with self._database.transaction() as db:
            messages, children = _tree(db, chat_id)
            if message_id not in messages:
                raise NotFoundError("That message is no longer in this chat.")
            while children[message_id]:
                message_id = children[message_id][-1]
            db.execute("UPDATE chats SET head_id = ? WHERE id = ?", (message_id, chat_id))

    def close(self) -> None:
        self._database.close()


def _column(db: sqlite3.Connection, chat_id: str, column: str) -> Any:
    row = db.execute(f"SELECT {column} FROM chats WHERE id = ?", (chat_id,)).fetchone()
    if row is None:
        raise NotFoundError("This chat has been deleted. Start a new chat to go on.")
    return row[0]


def _tree(db: sqlite3.Connection, chat_id: str) -> tuple[dict[int, Message], dict[int | None, list[int]]]:
    messages = {row[0]: _message(row) for row in db.execute(f"{_MESSAGE} WHERE chat_id = ? ORDER BY id", (chat_id,))}
    children = defaultdict(list)
    for message in messages.values():
        children[message.parent_id].append(message.id)
    return messages, children


def _add(db: sqlite3.Connection, chat_id: str, parent_id: int | None, role: str, content: str, status: Status) -> int:
    now = time.time()
    added = db.execute(
        "INSERT INTO messages (chat_id, parent_id, role, content, status, details, created) "
        "VALUES (?, ?, ?, ?, ?, '{}', ?)",
        (chat_id, parent_id, role, content, status, now),
    ).lastrowid
    assert added is not None
    db.execute("UPDATE chats SET head_id = ?, updated = ? WHERE id = ?", (added, now, chat_id))
    return added


def _chat(row: tuple[Any, ...]) -> Chat:
    return Chat(row[0], row[1], ChatSettings(**json.loads(row[2])), row[3])


def _message(row: tuple[Any, ...]) -> Message:
    return Message(row[0], row[1], row[2], row[3], row[4], row[5], json.loads(row[6]))
