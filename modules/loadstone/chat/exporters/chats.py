"""Chats as files: JSON with every branch, which can be imported again, and Markdown of the branch on show."""

import json
from collections.abc import Iterator, Sequence

from loadstone.chat.exporters.markdown import contained, fenced, one_line
from loadstone.chat.store.chats import ChatStore
from loadstone.chat.store.records import Chat, StoredMessage
from loadstone.errors import NotFoundError
from loadstone.generation.parser import split_reasoning

FORMAT, VERSION = "loadstone-chats", 1
_FIELDS = ("id", "parent_id", "role", "content", "status", "details", "created")


def as_json(store: ChatStore, chats: Sequence[Chat]) -> Iterator[str]:
    """Chat by chat, so that neither the memory nor the database is held for all of them at once."""
    yield f'{{"format": "{FORMAT}", "version": {VERSION}, "chats": ['
    separator = "\n"
    for chat in chats:
        try:
            with store.tree(chat.id) as tree:
                (created,) = tree.db.execute("SELECT created FROM chats WHERE id = ?", (chat.id,)).fetchone()
                query = f"SELECT {', '.join(_FIELDS)} FROM messages WHERE chat_id = ? AND deleted IS NULL ORDER BY id"
                rows = [dict(zip(_FIELDS, row, strict=True)) for row in tree.db.execute(query, (chat.id,))]
        except NotFoundError:  # deleted meanwhile
            continue
        stored = {
            "title": chat.title, "pinned": chat.pinned, "created": created, "updated": chat.updated,
            "settings": vars(chat.settings), "head_id": tree.head,
            "messages": [row | {"details": json.loads(row["details"])} for row in rows],
        }  # fmt: skip
        yield separator + json.dumps(stored, indent=1, ensure_ascii=False)
        separator = ",\n"
    yield "\n]}\n"


def as_markdown(chat: Chat, messages: Sequence[StoredMessage], speaker: str = "") -> str:
    blocks = [f"# {one_line(chat.title)}"]
    if chat.settings.system_prompt.strip():
        blocks += ["## System", contained(chat.settings.system_prompt)]
    for message in messages:
        blocks.append(f"## {one_line(_heading(message, speaker))}")
        for file in message.details.get("attachments", ()):
            blocks += [f"Attached: {one_line(file['name'])}", fenced(file["text"])]
        parts = split_reasoning(message.content)
        if message.role == "assistant" and parts.reasoning is not None:
            blocks += [contained(parts.reasoning, quoted=True), contained(parts.answer)]
        else:
            blocks.append(contained(message.content))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _heading(message: StoredMessage, speaker: str) -> str:
    if message.role == "user":
        return "You"
    name, model = speaker or "Assistant", message.details.get("model")
    return f"{name} ({model})" if model else name
