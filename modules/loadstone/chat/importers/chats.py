"""Adds the chats in some files to the store. Each file goes in whole, or not at all."""

import json
import sqlite3
import time
import uuid
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from loadstone.chat.exporters.chats import FORMAT, VERSION
from loadstone.chat.importers.chat_schema import FiledChat
from loadstone.chat.importers.foreign_logs import from_openai, from_textgen
from loadstone.chat.importers.loose_files import Imported, import_each, text_of
from loadstone.chat.json_store import first_problem
from loadstone.chat.presets import complete_sampling
from loadstone.chat.store.chats import ChatStore, add_chat
from loadstone.chat.store.records import Chat
from loadstone.chat.store.titles import title_of
from loadstone.errors import BadFileError
from loadstone.files import lowered, parse_json, whole_text

_ROWS_AT_ONCE = 100  # the search index is written out after each statement
_KNOWN = "Loadstone reads its own exports, text-generation-webui's logs, and lists of OpenAI-style messages."


def import_chats(store: ChatStore, files: dict[str, bytes]) -> Imported:
    def add(file: str, data: bytes, notes: list[str]) -> list[str]:
        chats = read_chat_file(file, data, notes)
        with store.database.transaction() as db:
            return [_add(db, file, chat) for chat in chats]

    return import_each(files, add)


def read_chat_file(file: str, data: bytes, notes: list[str]) -> list[FiledChat]:
    text = text_of(file, data, notes)
    try:
        chats = [FiledChat.model_validate(chat) for chat in _chats(file, _parsed(file, text), notes)]
    except ValidationError as error:
        raise BadFileError(f"{file} is damaged: {first_problem(error)}. Export it again.") from None
    except RecursionError:
        raise BadFileError(f"{file} is nested too deep to be a chat. {_KNOWN}") from None
    if not any(chat.messages for chat in chats):
        raise BadFileError(f"{file} has no messages in it.")
    return chats


def _parsed(file: str, text: str) -> Any:
    try:
        return parse_json(text, file)
    except BadFileError as error:
        try:  # one value on each line
            return [json.loads(line) for line in text.split("\n") if line.strip()]
        except ValueError:
            raise error from None


def _chats(file: str, value: Any, notes: list[str]) -> list[Any]:
    if isinstance(value, list):
        if any(isinstance(one, dict) and "role" in lowered(one) for one in value):
            return [from_openai(file, {"messages": value}, notes)]
        return [chat for one in value for chat in _chats(file, one, notes)]
    fields = lowered(value) if isinstance(value, dict) else {}
    if fields.get("format") == FORMAT and isinstance(fields.get("chats"), list):
        if str(fields.get("version")).removesuffix(".0") != str(VERSION):
            raise BadFileError(f"{file} was written by a newer Loadstone. Update this one.")
        return list(fields["chats"])
    if "internal" in fields or "data" in fields:
        return [from_textgen(file, fields, notes)]
    if isinstance(fields.get("messages"), list):
        return [from_openai(file, fields, notes)]
    raise BadFileError(f"{file} holds no chat. {_KNOWN}")


def _add(db: sqlite3.Connection, file: str, filed: FiledChat) -> str:
    settings, messages, now = filed.settings, filed.messages, time.time()
    settings.mix  # noqa: B018 (raises on a value out of range)
    complete_sampling(settings.sampling)
    settings = replace(settings, system_prompt=whole_text(settings.system_prompt))
    first = next((one.content for one in messages if one.role == "user"), messages[0].content if messages else "")
    times = [one.created for one in messages if one.created] or [now]
    chat = Chat(uuid.uuid4().hex, filed.title or title_of(first), settings, filed.updated or max(times), filed.pinned)
    tree = add_chat(db, chat, filed.created or min(times))
    if not _is_tree(filed):
        raise BadFileError(f"The messages in {file} do not join up into a chat. Export it again.")
    # Numbered in their own order, which is that of versions. An edited message comes after its children.
    (last,) = db.execute("SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'messages'").fetchone()
    ids: dict[int | None, int] = {one.id: number for number, one in enumerate(messages, last + 1)}
    rows = [
        (ids[one.id], chat.id, ids.get(one.parent_id), one.role, one.content,
         "interrupted" if one.status == "streaming" else one.status, json.dumps(one.details), one.created or now)
        for one in messages
    ]  # fmt: skip
    columns = "id, chat_id, parent_id, role, content, status, details, created"
    for at in range(0, len(rows), _ROWS_AT_ONCE):
        some = rows[at : at + _ROWS_AT_ONCE]
        marks = ", ".join(["(?, ?, ?, ?, ?, ?, ?, ?)"] * len(some))
        db.execute(f"INSERT INTO messages ({columns}) VALUES {marks}", [value for row in some for value in row])
    tree.show(ids.get(filed.head_id))
    return chat.id


def _is_tree(chat: FiledChat) -> bool:
    children: dict[int | None, list[int]] = {}
    for message in chat.messages:
        children.setdefault(message.parent_id, []).append(message.id)
    reached: list[int | None] = [None]
    for parent in reached:
        reached += children.pop(parent, ())
    return len({*reached}) == len(chat.messages) + 1
