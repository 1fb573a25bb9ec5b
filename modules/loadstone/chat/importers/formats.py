"""Tells whose chats a file holds, and has each read into our own export's layout."""

import base64
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from loadstone.chat.exporters.chats import FORMAT, VERSION
from loadstone.chat.importers.chatgpt import from_chatgpt, is_chatgpt
from loadstone.chat.importers.foreign_logs import from_openai, from_textgen
from loadstone.chat.importers.lm_studio import from_lm_studio, is_lm_studio
from loadstone.chat.importers.open_webui import from_open_webui, is_open_webui
from loadstone.chat.importers.reading import Reading
from loadstone.chat.importers.sillytavern import from_sillytavern, is_sillytavern
from loadstone.chat.importers.turns import Json, mapping, mappings, number, text
from loadstone.errors import BadFileError, TooLargeError
from loadstone.files import lowered

KNOWN = (
    "Loadstone reads the chats of ChatGPT, LM Studio, Open WebUI, SillyTavern and text-generation-webui, "
    "its own exports, and lists of OpenAI-style messages."
)
_APPS = ((is_chatgpt, from_chatgpt), (is_open_webui, from_open_webui), (is_lm_studio, from_lm_studio))

Reader = Callable[[Reading], Json]


def readers(values: Iterable[Any]) -> Iterator[Reader]:
    """One for each chat. The values are a file's or a list's: chats, lists of them, or the messages of one."""
    values = iter(values)
    for value in values:
        fields = lowered(value) if isinstance(value, dict) else {}
        if isinstance(value, list | Iterator):
            yield from readers(value)
        elif "role" in fields:
            yield partial(from_openai, {"messages": [value, *values]})
        elif is_sillytavern(mapping(value)):
            yield partial(from_sillytavern, [*map(mapping, chain([value], values))])
        elif isinstance(chats := fields.get("chats", fields.get("conversations")), list | Iterator):
            if fields.get("format") != FORMAT:
                yield from readers(chats)
            elif number(fields.get("version")) in range(1, VERSION + 1):
                yield from (partial(_from_own, mapping(chat)) for chat in chats)
            else:
                raise BadFileError("It was written by a newer Loadstone. Update this one.")
        else:
            yield _reader_of(mapping(value), fields)


def _reader_of(value: Json, fields: Json) -> Reader:
    for is_theirs, read in _APPS:
        if is_theirs(value):
            return partial(read, value)
    if "internal" in fields or "data" in fields:
        return partial(from_textgen, fields)
    return partial(from_openai, fields) if isinstance(fields.get("messages"), list) else _refuse


def _refuse(reading: Reading) -> Json:
    raise BadFileError(f"{reading.file_name} holds something that is no chat. {KNOWN}")


def _from_own(chat: Json, reading: Reading) -> Json:
    for data in mapping(chat.get("pictures")).values():
        try:
            reading.picture(base64.b64decode(text(data)))
        except (BadFileError, TooLargeError, ValueError):
            continue  # the messages that use it tell of it
    for message in mappings(chat.get("messages")):
        details = mapping(message.get("details"))
        for holder in chain(mappings(details.get("attachments")), mappings(details.get("tool_calls"))):
            if isinstance(named := holder.get("pictures"), list):
                holder["pictures"] = [digest for digest in named if text(digest) in reading.pictures]
                if holder["pictures"] != named:
                    reading.leave_out("pictures that are damaged, or not in the export")
    return chat
