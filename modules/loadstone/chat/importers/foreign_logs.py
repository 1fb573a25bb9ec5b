"""Other apps' chats, in our own export's layout: text-generation-webui's two formats, and OpenAI's messages."""

import html
import json
from datetime import datetime

from loadstone.chat.importers.loose_files import note_unused, unknown_keys
from loadstone.chat.importers.reading import Reading
from loadstone.chat.importers.turns import Json, listed
from loadstone.errors import BadFileError
from loadstone.files import lowered

_GREETING = "<|BEGIN-VISIBLE-CHAT|>"
_TEXTGEN_KEYS = ("internal", "visible", "metadata", "data", "data_visible")
_SYSTEM_KEYS = ("system", "system_prompt", "systemprompt", "system_message", "instructions")  # beside the messages
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MESSAGE_KEYS = ("role", "content", "images", "tool_calls", "function_call", "tool_call_id", *_REASONING_KEYS)


def from_textgen(log: Json, reading: Reading) -> Json:
    file, notes, is_new = reading.file_name, reading.notes, "internal" in log
    rows = log["internal" if is_new else "data"]
    shown = log.get("visible" if is_new else "data_visible") or rows
    if not (_are_pairs(rows) and _are_pairs(shown)):
        raise BadFileError(f"The history in {file} must be a list of [message, reply] pairs. Export it again.")
    metadata, messages, head = _mapping(log.get("metadata")), list[Json](), None
    for number, pair in enumerate(rows):
        for side, role in enumerate(("user", "assistant")):
            facts = _mapping(metadata.get(f"{role}_{number}"))
            if pair[side] == _GREETING or not (pair[side] or facts.get("attachments")):
                continue
            own = {"content": pair[side] or "", "visible_content": shown[number][side] if shown[number:] else None}
            versions = [_mapping(one) for one in listed(facts.get("versions"))]
            current = str(facts.get("current_version_index")).removesuffix(".0")
            at = next((index for index in range(len(versions)) if str(index) == current), len(versions))
            versions[at : at + 1] = [facts | own]
            files, first = _attachments(facts, reading), len(messages)
            messages += [
                {"id": first + index, "parent_id": head, "role": role, **_version(version, files, is_new)}
                for index, version in enumerate(versions)
            ]
            head = first + at
            if facts.get("tool_sequence"):
                reading.leave_out("tool calls")
    note_unused(file, unknown_keys(log, _TEXTGEN_KEYS), notes)
    return {"head_id": head, "messages": messages}


def from_openai(chat: Json, reading: Reading) -> Json:
    file, notes = reading.file_name, reading.notes
    system = [_content(chat[key], reading) for key in _SYSTEM_KEYS if chat.get(key)]
    unused, messages = unknown_keys(chat, ("messages", "title", *_SYSTEM_KEYS)), list[Json]()
    for number, entry in enumerate(map(_mapping, chat["messages"]), 1):
        unused += unknown_keys(entry, _MESSAGE_KEYS)
        role, text = str(entry.get("role")).strip().lower(), _content(entry.get("content"), reading)
        if role not in ("system", "developer", "user", "assistant", "tool", "function"):
            raise BadFileError(f"Message {number} of {file} needs a role: system, user, assistant or tool.")
        if calls := entry.get("tool_calls") or entry.get("function_call"):
            text = f"{text}\n\n```json\n{json.dumps(calls, indent=2, ensure_ascii=False)}\n```".lstrip()
        if reasoning := _content(next(filter(None, map(entry.get, _REASONING_KEYS)), None), reading):
            text = f"<think>{reasoning}</think>{text}"
        if role in ("tool", "function"):
            notes.append(f"The tool results in {file} are shown as messages of yours.")
        if role in ("system", "developer"):
            system.append(text)
        else:
            parent = len(messages) - 1 if messages else None
            role = "assistant" if role == "assistant" else "user"
            details = {"attachments": files} if (files := _pictures(entry, reading)) else {}
            messages.append(
                {"id": len(messages), "parent_id": parent, "role": role, "content": text, "details": details}
            )
    note_unused(file, unused, notes)
    title = chat["title"] if isinstance(chat.get("title"), str) else ""
    return {"title": title, "settings": {"system_prompt": "\n\n".join(dict.fromkeys(system))}, "messages": messages}


def _content(content: object, reading: Reading) -> str:
    texts = []
    for part in content if isinstance(content, list) else [] if content is None else [content]:
        if isinstance(part, int | float):  # a reply of 42, as a script writes it
            texts.append(json.dumps(part))
        elif isinstance(text := part if isinstance(part, str) else _mapping(part).get("text"), str):
            texts.append(text)
        elif "image_url" not in _mapping(part):
            reading.leave_out("parts of messages that are neither text nor pictures")
    return "\n".join(texts)


def _pictures(message: Json, reading: Reading) -> list[Json]:
    """As OpenAI's messages hold them, or Ollama's."""
    given = [part["image_url"] for part in map(_mapping, listed(message.get("content"))) if "image_url" in part]
    urls = [str(_mapping(one).get("url", one)) for one in given]
    urls += [f"data:image/*;base64,{one}" for one in listed(message.get("images"))]
    return [reading.file("Picture", url) for url in urls]


def _version(version: Json, files: list[Json], is_escaped: bool) -> Json:
    own, shown = version.get("content") or "", version.get("visible_content")
    shown = own if not isinstance(shown, str) or shown in ("", own) else html.unescape(shown) if is_escaped else shown
    details = {"for_model": own} if shown != own else {}
    details |= {"attachments": files} if files else {}
    details |= {"model": version["model_name"]} if version.get("model_name") else {}
    try:
        created = datetime.strptime(str(version.get("timestamp")).strip(), "%b %d, %Y %H:%M").timestamp()
    except (ValueError, OverflowError, OSError):
        created = 0
    return {"content": shown, "details": details, "created": created if created > 0 else None}


def _attachments(facts: Json, reading: Reading) -> list[Json]:
    files = []
    for one in map(_mapping, listed(facts.get("attachments"))):
        name = str(one.get("name") or "attachment")
        is_text = one.get("type") != "image" and isinstance(one.get("content"), str)
        files.append(
            {"name": name, "text": one["content"]} if is_text else reading.file(name, str(one.get("image_data")))
        )
    return files


def _are_pairs(rows: object) -> bool:
    return isinstance(rows, list) and all(
        isinstance(row, list) and len(row) >= 2 and all(isinstance(text, str | None) for text in row[:2])
        for row in rows
    )


def _mapping(value: object) -> Json:
    return lowered(value) if isinstance(value, dict) else {}
