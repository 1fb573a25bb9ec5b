"""Other apps' chats, in our own export's layout: text-generation-webui's two formats, and OpenAI's messages."""

import html
import json
from datetime import datetime
from typing import Any

from loadstone.chat.importers.loose_files import note_unused, unknown_keys
from loadstone.errors import BadFileError
from loadstone.files import lowered

Json = dict[str, Any]

_GREETING = "<|BEGIN-VISIBLE-CHAT|>"
_TEXTGEN_KEYS = ("internal", "visible", "metadata", "data", "data_visible")
_SYSTEM_KEYS = ("system", "system_prompt", "systemprompt", "system_message", "instructions")  # beside the messages
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MESSAGE_KEYS = ("role", "content", "tool_calls", "function_call", "tool_call_id", *_REASONING_KEYS)


def from_textgen(file: str, log: Json, notes: list[str]) -> Json:
    is_new = "internal" in log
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
            versions = [_mapping(one) for one in _listed(facts.get("versions"))]
            current = str(facts.get("current_version_index")).removesuffix(".0")
            at = next((index for index in range(len(versions)) if str(index) == current), len(versions))
            versions[at : at + 1] = [facts | own]
            files, first = _attachments(file, facts, notes), len(messages)
            messages += [
                {"id": first + index, "parent_id": head, "role": role, **_version(version, files, is_new)}
                for index, version in enumerate(versions)
            ]
            head = first + at
            if facts.get("tool_sequence"):
                notes.append(f"The tool calls in {file} are left out.")
    note_unused(file, unknown_keys(log, _TEXTGEN_KEYS), notes)
    return {"head_id": head, "messages": messages}


def from_openai(file: str, chat: Json, notes: list[str]) -> Json:
    system = [_content(file, chat[key], notes) for key in _SYSTEM_KEYS if chat.get(key)]
    unused, messages = unknown_keys(chat, ("messages", "title", *_SYSTEM_KEYS)), list[Json]()
    for number, entry in enumerate(map(_mapping, chat["messages"]), 1):
        unused += unknown_keys(entry, _MESSAGE_KEYS)
        role, text = str(entry.get("role")).strip().lower(), _content(file, entry.get("content"), notes)
        if role not in ("system", "developer", "user", "assistant", "tool", "function"):
            raise BadFileError(f"Message {number} of {file} needs a role: system, user, assistant or tool.")
        if calls := entry.get("tool_calls") or entry.get("function_call"):
            text = f"{text}\n\n```json\n{json.dumps(calls, indent=2, ensure_ascii=False)}\n```".lstrip()
        if reasoning := _content(file, next(filter(None, map(entry.get, _REASONING_KEYS)), None), notes):
            text = f"<think>{reasoning}</think>{text}"
        if role in ("tool", "function"):
            notes.append(f"The tool results in {file} are shown as messages of yours.")
        if role in ("system", "developer"):
            system.append(text)
        else:
            parent = len(messages) - 1 if messages else None
            role = "assistant" if role == "assistant" else "user"
            messages.append({"id": len(messages), "parent_id": parent, "role": role, "content": text})
    note_unused(file, unused, notes)
    title = chat["title"] if isinstance(chat.get("title"), str) else ""
    return {"title": title, "settings": {"system_prompt": "\n\n".join(dict.fromkeys(system))}, "messages": messages}


def _content(file: str, content: object, notes: list[str]) -> str:
    texts = []
    for part in content if isinstance(content, list) else [] if content is None else [content]:
        if isinstance(part, int | float):  # a reply of 42, as a script writes it
            texts.append(json.dumps(part))
        elif isinstance(text := part if isinstance(part, str) else _mapping(part).get("text"), str):
            texts.append(text)
        else:
            notes.append(f"The parts of {file} that are not text, such as pictures, are left out.")
    return "\n".join(texts)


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


def _attachments(file: str, facts: Json, notes: list[str]) -> list[Json]:
    listed = [_mapping(one) for one in _listed(facts.get("attachments"))]
    kept = [one for one in listed if one.get("type") != "image" and isinstance(one.get("content"), str)]
    if len(kept) < len(listed):
        notes.append(f"The pictures in {file} are left out.")
    return [{"name": str(one.get("name") or "attachment"), "text": one["content"]} for one in kept]


def _are_pairs(rows: object) -> bool:
    return isinstance(rows, list) and all(
        isinstance(row, list) and len(row) >= 2 and all(isinstance(text, str | None) for text in row[:2])
        for row in rows
    )


def _mapping(value: object) -> Json:
    return lowered(value) if isinstance(value, dict) else {}


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
