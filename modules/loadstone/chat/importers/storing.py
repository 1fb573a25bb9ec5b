"""Puts imported chats into the store. A chat that is there already gets only the messages that it lacks."""

import json
import sqlite3
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from loadstone.chat.exporters.chats import OWN_SOURCE
from loadstone.chat.importers.chat_schema import FiledChat, FiledMessage
from loadstone.chat.importers.reading import fingerprint
from loadstone.chat.store.chats import add_chat, imported_as
from loadstone.chat.store.pictures import add_picture
from loadstone.chat.store.records import Chat
from loadstone.chat.store.tree import Tree
from loadstone.message import Image

_ROWS_AT_ONCE = 100  # the search index is written out after each statement
_COLUMNS = ("id", "chat_id", "parent_id", "role", "content", "status", "details", "created", "source")


class _Row(NamedTuple):
    id: int
    parent_id: int | None
    role: str
    content: str
    source: str | None


@dataclass(frozen=True)
class Ready:
    chat: FiledChat
    keys: dict[int, str]  # as `message_keys` gives them
    pictures: Sequence[Image]


def message_keys(messages: Iterable[FiledMessage | _Row]) -> dict[int, str]:
    """What each message that joins up is known by, parents first: its own source, or else all that leads to it."""
    children: dict[int | None, list[FiledMessage | _Row]] = {}
    for message in messages:
        children.setdefault(message.parent_id, []).append(message)
    keys: dict[int, str] = {}
    reached: list[tuple[int | None, str]] = [(None, "")]
    for parent, parent_key in reached:
        twins = Counter[tuple[str, str]]()
        for one in children.pop(parent, ()):
            twins[said := (one.role, one.content)] += 1
            keys[one.id] = one.source or fingerprint([parent_key, *said, twins[said]])
            reached.append((one.id, keys[one.id]))
    return keys


def store_chat(db: sqlite3.Connection, ready: Ready) -> tuple[str, Literal["new", "grown", "known"]]:
    filed, now = ready.chat, time.time()
    times = [one.created for one in filed.messages if one.created] or [filed.created or now]
    updated = filed.updated or max(times)
    if known := imported_as(db, filed.source) or _own_chat(db, filed.source):
        tree = Tree(db, known)
        if changed := _merge(tree, ready):
            db.execute("UPDATE chats SET updated = max(updated, ?) WHERE id = ?", (updated, known))
    else:
        chat = Chat(uuid.uuid4().hex, filed.title, filed.settings, updated, filed.pinned)
        tree, changed = add_chat(db, chat, filed.created or min(times), source=filed.source), True
        tree.show(_insert(tree, ready, filed.messages, {}).get(filed.head_id))
    for image in ready.pictures:
        if db.execute("SELECT 1 FROM picture_uses WHERE digest = ?", (image.digest,)).fetchone():
            add_picture(db, image)
    return tree.chat_id, "new" if not known else "grown" if changed else "known"


def _own_chat(db: sqlite3.Connection, source: str) -> str | None:
    """The chat itself, if it was exported from this store."""
    query = "SELECT id FROM chats WHERE id = ? AND deleted IS NULL"
    return next((chat_id for (chat_id,) in db.execute(query, (source.removeprefix(OWN_SOURCE),))), None)


def _merge(tree: Tree, ready: Ready) -> bool:
    """Returns whether anything was added. What has been written, edited or deleted here stays so."""
    query = "SELECT id, parent_id, role, content, source, deleted FROM messages WHERE chat_id = ? ORDER BY id"
    rows = tree.db.execute(query, (tree.chat_id,)).fetchall()
    live = {row[0]: _Row(*row[:5]) for row in rows if row[5] is None}
    stored = {key: message_id for message_id, key in message_keys(live.values()).items()}
    filed, seen = {one.id: one for one in ready.chat.messages}, {row[4] for row in rows} | stored.keys()
    # A message that is not here, though one that follows it is, has been deleted and erased.
    old = set[int | None]()
    for number, key in reversed(ready.keys.items()):
        if key in seen or number in old:
            old |= {number, filed[number].parent_id}
    places: dict[int | None, int | None] = {}
    completed = False
    for number, key in ready.keys.items():
        if key in stored:
            places[number] = stored[key]
            completed |= _complete_files(tree, stored[key], filed[number])
        elif number in old:
            places[number] = places.get(filed[number].parent_id)
    if new := [one for one in filed.values() if one.id not in old]:
        is_untouched = tree.head not in live or live[tree.head].source is not None
        head = _insert(tree, ready, new, places).get(ready.chat.head_id)
        if is_untouched:
            tree.show(head)
    return bool(new) or completed


def _complete_files(tree: Tree, message_id: int, filed: FiledMessage) -> bool:
    """For when an earlier import lacked the message's pictures or files, and this one has them."""
    if not (given := filed.details.get("attachments")):
        return False
    details = tree.get(message_id).details
    if len(kept := details.get("attachments", [])) != len(given):
        return False
    files = [old if old["text"] or old.get("pictures") else new for old, new in zip(kept, given, strict=True)]
    if files == kept:
        return False
    changed = json.dumps(details | {"attachments": files})
    tree.db.execute("UPDATE messages SET details = ? WHERE id = ?", (changed, message_id))
    return True


def _insert(
    tree: Tree, ready: Ready, messages: Sequence[FiledMessage], places: dict[int | None, int | None]
) -> dict[int | None, int | None]:
    """`places` has the stored id of each filed message. They are returned with those of the new ones."""
    # Numbered in their own order, which is that of versions. An edited message comes after its children.
    (last,) = tree.db.execute("SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'messages'").fetchone()
    places = places | {one.id: number for number, one in enumerate(messages, last + 1)}
    now = time.time()
    rows = [
        (places[one.id], tree.chat_id, places.get(one.parent_id), one.role, one.content,
         "interrupted" if one.status == "streaming" else one.status, json.dumps(one.details), one.created or now,
         ready.keys[one.id])
        for one in messages
    ]  # fmt: skip
    for at in range(0, len(rows), _ROWS_AT_ONCE):
        some = rows[at : at + _ROWS_AT_ONCE]
        marks = ", ".join([f"({', '.join('?' * len(_COLUMNS))})"] * len(some))
        query = f"INSERT INTO messages ({', '.join(_COLUMNS)}) VALUES {marks}"
        tree.db.execute(query, [value for row in some for value in row])
    return places
