"""Chats, each a tree of messages. The server holds the only copy; a browser tab holds ids."""

import json
import sqlite3
import time
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from loadstone.chat.store.database import Database
from loadstone.chat.store.draft_files import DraftFiles
from loadstone.chat.store.inheritance import read_defaults, write_defaults
from loadstone.chat.store.pictures import Pictures
from loadstone.chat.store.preferences import Preferences
from loadstone.chat.store.project_documents import ProjectDocuments
from loadstone.chat.store.projects import Projects, require_project
from loadstone.chat.store.records import Chat, ChatSettings, Status, StoredMessage, Trace
from loadstone.chat.store.titles import title_of, typed_title
from loadstone.chat.store.trash import erase_expired
from loadstone.chat.store.tree import Tree, find_message
from loadstone.errors import NotFoundError

_CHAT = "SELECT id, title, settings, updated, pinned, comparing, project_id FROM chats WHERE deleted IS NULL"
# A message and its copies share one trace, which any of them may hold.
_TRACE = """
    FROM messages m JOIN traces ON message_id IN (
        SELECT coalesce(m.origin_id, m.id)
        UNION ALL SELECT id FROM messages WHERE origin_id = coalesce(m.origin_id, m.id)
    ) WHERE m.id = ?
"""


class ChatStore:
    def __init__(self, path: Path) -> None:
        self.database = Database(path)
        self.draft_files = DraftFiles(self.database)
        self.pictures = Pictures(self.database)
        self.preferences = Preferences(self.database)
        self.projects = Projects(self.database)
        self.documents = ProjectDocuments(self.database)

    def mark_interrupted(self) -> None:
        """For the server's start. A command that only reads the chats may run beside replies in progress."""
        with self.database.transaction() as db:
            db.execute("UPDATE messages SET status = 'interrupted' WHERE status = 'streaming'")
            erase_expired(db)
        self.draft_files.erase_expired()
        self.pictures.erase_unused()

    def recent(self, count: int) -> list[Chat]:
        return self._chats("ORDER BY updated DESC LIMIT ?", count)

    def in_project(self, project_id: str | None, count: int) -> list[Chat]:
        """The latest first. With None, those that are in no project."""
        return self._chats("AND project_id IS ? ORDER BY updated DESC LIMIT ?", project_id, count)

    def pinned(self) -> list[Chat]:
        return self._chats("AND pinned ORDER BY updated DESC")

    def find(self, chat_id: str) -> Chat | None:
        return next(iter(self._chats("AND id = ?", chat_id)), None)

    def defaults(self) -> ChatSettings:
        """For new chats outside any project."""
        with self.database.transaction() as db:
            return read_defaults(db)

    def set_defaults(self, settings: ChatSettings) -> None:
        with self.database.transaction() as db:
            write_defaults(db, settings)

    def create(
        self, first_message: str, settings: ChatSettings, *, named: bool = True, project_id: str | None = None
    ) -> Chat:
        chat = Chat(uuid.uuid4().hex, title_of(first_message), settings, time.time(), project_id=project_id)
        with self.database.transaction() as db:
            if project_id:
                require_project(db, project_id)
            add_chat(db, chat, chat.updated, named=named)
        return chat

    def change_settings(self, chat_id: str, changes: Mapping[str, Any]) -> ChatSettings:
        """Only the named settings change, so a stale tab cannot undo what another has set."""
        with self.tree(chat_id) as tree:
            (stored,) = tree.db.execute("SELECT settings FROM chats WHERE id = ?", (chat_id,)).fetchone()
            stored = json.loads(stored) | dict(changes)
            if changes:
                tree.db.execute("UPDATE chats SET settings = ? WHERE id = ?", (json.dumps(stored), chat_id))
        return ChatSettings(**stored)

    def rename(self, chat_id: str, title: str) -> None:
        with self.tree(chat_id) as tree:
            tree.db.execute("UPDATE chats SET title = ?, named = 1 WHERE id = ?", (typed_title(title), chat_id))

    def pin(self, chat_id: str, pinned: bool) -> None:
        with self.tree(chat_id) as tree:
            tree.db.execute("UPDATE chats SET pinned = ? WHERE id = ?", (pinned, chat_id))

    def delete(self, chat_id: str) -> None:
        with self.database.transaction() as db:
            db.execute("UPDATE chats SET deleted = ? WHERE id = ?", (time.time(), chat_id))
            erase_expired(db)

    def restore(self, chat_id: str) -> None:
        with self.database.transaction() as db:
            if not db.execute("UPDATE chats SET deleted = NULL WHERE id = ?", (chat_id,)).rowcount:
                raise NotFoundError("That chat has been erased, or was deleted more than a day ago.")

    def branch(self, chat_id: str, message_id: int) -> str:
        """A new chat that holds this one up to that message. Returns its id."""
        chat = self.find(chat_id)
        with self.tree(chat_id) as tree:
            assert chat is not None
            title = f"{chat.title.removesuffix(' (branch)')} (branch)"
            new = Chat(uuid.uuid4().hex, title, chat.settings, time.time(), project_id=chat.project_id)
            copy = add_chat(tree.db, new, new.updated)
            last = None
            for message in tree.path(tree.get(message_id).id):
                status = "interrupted" if message.status == "streaming" else message.status
                last = copy.add(last, message.role, message.content, status, message.details)
                tree.db.execute(f"INSERT INTO traces SELECT ?, packed {_TRACE} LIMIT 1", (last, message.id))
            copy.move_head(last)
        return copy.chat_id

    @contextmanager
    def tree(self, chat_id: str) -> Iterator[Tree]:
        with self.database.transaction() as db:
            yield Tree(db, chat_id)

    def thread(self, chat_id: str, most: int = -1) -> list[StoredMessage]:
        """The branch on show, or its last few messages, from first to last."""
        with self.tree(chat_id) as tree:
            return tree.path(tree.head, most)

    def message(self, message_id: int) -> StoredMessage | None:
        with self.database.transaction() as db:
            return find_message(db, message_id)

    def save_reply(
        self, message_id: int, content: str, status: Status, details: Mapping[str, Any], trace: Trace | None = None
    ) -> None:
        packed = trace and zlib.compress(json.dumps(vars(trace), separators=(",", ":")).encode())
        with self.database.transaction() as db:
            db.execute(
                "UPDATE messages SET content = ?, status = ?, details = ? WHERE id = ?",
                (content, status, json.dumps(details), message_id),
            )
            if packed:
                db.execute(
                    "INSERT OR REPLACE INTO traces SELECT id, ? FROM messages WHERE id = ?", (packed, message_id)
                )

    def trace(self, message_id: int) -> Trace:
        with self.database.transaction() as db:
            row = db.execute(f"SELECT packed {_TRACE}", (message_id,)).fetchone()
        return Trace(**json.loads(zlib.decompress(row[0]))) if row else Trace()

    def close(self) -> None:
        self.database.close()

    def _chats(self, rest: str, *values: object) -> list[Chat]:
        with self.database.transaction() as db:
            rows = db.execute(f"{_CHAT} {rest}", values).fetchall()
        return [
            Chat(chat_id, title, ChatSettings(**json.loads(settings)), updated, bool(pinned), bool(comparing), project)
            for chat_id, title, settings, updated, pinned, comparing, project in rows
        ]


def add_chat(
    db: sqlite3.Connection, chat: Chat, created: float, *, named: bool = True, source: str | None = None
) -> Tree:
    """`source` is what an imported chat is known by."""
    settings = json.dumps(asdict(chat.settings))
    db.execute(
        "INSERT INTO chats (id, title, settings, created, updated, pinned, named, project_id, source) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (chat.id, chat.title, settings, created, chat.updated, chat.pinned, named, chat.project_id, source),
    )
    return Tree(db, chat.id)


def imported_as(db: sqlite3.Connection, source: str) -> str | None:
    """The id of the chat that came from there, unless it has been deleted."""
    row = db.execute("SELECT id FROM chats WHERE source = ? AND deleted IS NULL", (source,)).fetchone()
    return row[0] if row else None


def complete_title(tree: Tree, message: str) -> None:
    """For a chat that was opened by a character's greeting, and so far has only its name."""
    query = "UPDATE chats SET title = title || ': ' || ?, named = 1 WHERE id = ? AND NOT named"
    tree.db.execute(query, (title_of(message), tree.chat_id))
