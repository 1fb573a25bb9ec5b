"""Chats as files: JSON with every branch, which can be imported again, and Markdown of the branch on show."""

import base64
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from loadstone.chat.exporters.markdown import contained, fenced, one_line
from loadstone.chat.store.chats import ChatStore
from loadstone.chat.store.records import Chat, StoredMessage
from loadstone.chat.store.schema import digests
from loadstone.errors import NotFoundError
from loadstone.generation.parser import split_reasoning
from loadstone.generation.tool_use import ToolUse
from loadstone.message import Image
from loadstone.pictures import data_url

FORMAT, VERSION = "loadstone-chats", 2
OWN_SOURCE = "loadstone:"  # with its id, what a chat that was begun here is known by
_FIELDS = ("id", "parent_id", "role", "content", "status", "details", "created", "source")
_OUTCOMES = {
    "done": "Result:",
    "failed": "It failed:",
    "refused": "You refused it.",
    "waiting": "It was not approved, and not made.",
    "running": "It was cut short.",
}


def as_json(store: ChatStore, chats: Sequence[Chat]) -> Iterator[str]:
    """Chat by chat, so that neither the memory nor the database is held for all of them at once."""
    yield f'{{"format": "{FORMAT}", "version": {VERSION}, "chats": ['
    separator = "\n"
    for chat in chats:
        try:
            with store.tree(chat.id) as tree:
                query = "SELECT created, source FROM chats WHERE id = ?"
                created, source = tree.db.execute(query, (chat.id,)).fetchone()
                query = f"SELECT {', '.join(_FIELDS)} FROM messages WHERE chat_id = ? AND deleted IS NULL ORDER BY id"
                rows = [dict(zip(_FIELDS, row, strict=True)) for row in tree.db.execute(query, (chat.id,))]
        except NotFoundError:  # deleted meanwhile
            continue
        stored = {
            "source": source or OWN_SOURCE + chat.id,
            "title": chat.title, "pinned": chat.pinned, "created": created, "updated": chat.updated,
            "settings": vars(chat.settings), "head_id": tree.head,
            "messages": [row | {"details": json.loads(row["details"])} for row in rows],
        }  # fmt: skip
        yield separator + json.dumps(stored, indent=1, ensure_ascii=False).removesuffix("\n}") + ',\n "pictures": {'
        yield from _pictures(store, json.loads(digests("".join(row["details"] for row in rows))))
        yield "}\n}"
        separator = ",\n"
    yield "\n]}\n"


def _pictures(store: ChatStore, named: list[str]) -> Iterator[str]:
    """The members of a JSON object, one at a time: each picture's digest, and its file in base64."""
    separator = "\n"
    for digest in dict.fromkeys(named):
        with suppress(NotFoundError):  # its message has been erased meanwhile
            yield f'{separator}  "{digest}": "{base64.b64encode(store.pictures.get(digest).data).decode()}"'
            separator = ",\n"


def as_markdown(
    chat: Chat, messages: Sequence[StoredMessage], speaker: str = "", picture: Callable[[str], Image] | None = None
) -> str:
    """With `picture`, which gives one by its digest, the pictures are in the text as data URLs."""
    blocks = [f"# {one_line(chat.title)}"]
    if chat.settings.system_prompt.strip():
        blocks += ["## System", contained(chat.settings.system_prompt)]
    for message in messages:
        blocks.append(f"## {one_line(_heading(message, speaker))}")
        for file in message.details.get("attachments", ()):
            blocks += [f"Attached: {one_line(file['name'])}", file["text"] and fenced(file["text"])]
            blocks += [f"![]({data_url(picture(digest))})" for digest in file.get("pictures", ()) if picture]
        blocks += _reply_blocks(message, picture) if message.role == "assistant" else [contained(message.content)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _reply_blocks(message: StoredMessage, picture: Callable[[str], Image] | None) -> Iterator[str]:
    """Each tool call is where it was made, unless an extension has changed the text since."""
    text, start = message.content, 0
    for use in ToolUse.all_in(message.details):
        end = 0 if "for_model" in message.details else max(start, use.at)
        yield from _said(text[start:end])
        name = " from ".join(filter(None, [use.tool or use.name, use.server]))
        yield from (f"Tool call: {one_line(name)}", fenced(use.arguments), _OUTCOMES[use.status])
        yield use.result and fenced(use.result)
        yield from (f"![]({data_url(picture(digest))})" for digest in use.pictures if picture)
        yield contained(use.reasoning, quoted=True)
        start = end
    yield from _said(text[start:])


def _said(text: str) -> list[str]:
    parts = split_reasoning(text)
    if parts.reasoning is None:
        return [contained(text)]
    return [contained(parts.reasoning, quoted=True), contained(parts.answer)]


def _heading(message: StoredMessage, speaker: str) -> str:
    if message.role == "user":
        return "You"
    name, model = speaker or "Assistant", message.details.get("model")
    return f"{name} ({model})" if model else name
