"""Open WebUI's export. A chat's history is a tree, and a reply holds its reasoning and its calls in <details> tags."""

import html
import json
import re
from contextlib import suppress

from loadstone.chat.importers.reading import Reading
from loadstone.chat.importers.turns import Json, Turn, is_on, listed, mapping, mappings, moment, sampling_of, text
from loadstone.engine.sampling import LLAMA_CPP_NAMES, NUMBERS

_SAMPLING = {name: name for name in NUMBERS} | {theirs: ours for ours, theirs in LLAMA_CPP_NAMES.items()}
_OPENING = re.compile(r'<details type="(reasoning|tool_calls|code_interpreter)"((?:\s+\w+="[^"]*+")*+)\s*>')
_SUMMARY = re.compile(r"\A\s*<summary>[^<]*</summary>")
_CLOSING = "</details>"


def is_open_webui(value: Json) -> bool:
    return "messages" in mapping(_inner(value).get("history")) or "messages" in mapping(value.get("chat"))


def from_open_webui(record: Json, reading: Reading) -> Json:
    chat = _inner(record)
    history = mapping(chat.get("history"))
    nodes = {key: node for key, node in mapping(history.get("messages")).items() if mapping(node).get("role")}
    if not nodes:  # the branch on show, which is all that its first versions kept
        nodes = {str(at): one | {"parentId": str(at - 1)} for at, one in enumerate(mappings(chat.get("messages")))}
    parameters = dict(mapping(chat.get("params")))
    system = [text(parameters.pop("system", "")) or text(chat.get("system"))]
    system += [text(node.get("content")) for node in nodes.values() if node.get("role") == "system"]
    said = [key for key, node in nodes.items() if node.get("role") != "system"]
    said.sort(key=lambda key: moment(nodes[key].get("timestamp")) or 0)
    numbers = {key: at for at, key in enumerate(said)}

    def parent(key: str) -> int | None:
        above = text(nodes[key].get("parentId"))
        return numbers.get(above if above in numbers else text(nodes.get(above, {}).get("parentId")))

    sampling, unused = sampling_of(parameters, _SAMPLING)
    for name in unused:
        reading.leave_out(f"the setting {name[:60]}")
    if record.get("folder_id") or listed(mapping(record.get("meta")).get("tags")):
        reading.leave_out("folders and tags")
    chat_id = text(record.get("id") or chat.get("id"))
    return {
        "source": chat_id and f"open-webui:{chat_id}", "title": text(record.get("title") or chat.get("title")),
        "created": moment(record.get("created_at") or chat.get("timestamp")),
        "updated": moment(record.get("updated_at")), "pinned": is_on(record.get("pinned")),
        "settings": {"system_prompt": "\n\n".join(filter(None, system)), "sampling": sampling},
        "head_id": numbers.get(text(history.get("currentId"))),
        "messages": [_turn(nodes[key], reading).filed(numbers[key], parent(key)) for key in said],
    }  # fmt: skip


def _inner(record: Json) -> Json:
    return mapping(record.get("chat")) or record


def _turn(message: Json, reading: Reading) -> Turn:
    turn = Turn("user" if message.get("role") == "user" else "assistant", moment(message.get("timestamp")))
    turn.model, content = text(message.get("model")), text(message.get("content"))
    if turn.role == "user":
        turn.say(content)
    elif output := mappings(message.get("output")):
        _add_output(turn, output, reading)
    if turn.role == "assistant" and turn.is_empty:
        _add_tagged(turn, content)
    if error := text(mapping(message.get("error")).get("content")):
        turn.details["error"] = error
    if message.get("sources") or message.get("citations"):
        reading.leave_out("the sources that replies cite")
    for one in mappings(message.get("files")):
        name = text(one.get("name")) or ("Picture" if one.get("type") == "image" else "File")
        words = text(mapping(mapping(one.get("file")).get("data")).get("content") or one.get("content"))
        turn.files.append({"name": name, "text": words} if words else reading.file(name, text(one.get("url"))))
    return turn


def _add_output(turn: Turn, items: list[Json], reading: Reading) -> None:
    """Newer versions keep a reply as the items of OpenAI's Responses API."""
    calls: dict[str, Json] = {}
    for item in items:
        kind, parts = text(item.get("type")), item.get("summary") or item.get("content") or item.get("output")
        said = text(parts) or "".join(text(part.get("text")) for part in mappings(parts))
        if kind in ("message", "reasoning"):
            (turn.say if kind == "message" else turn.think)(said.strip("\n"))
        elif kind == "function_call":
            calls[text(item.get("call_id"))] = turn.call(text(item.get("name")), item.get("arguments"))
        elif kind == "function_call_output" and (call := calls.get(text(item.get("call_id")))):
            call["result"] = said
        elif kind == "open_webui:code_interpreter":
            turn.call("code_interpreter", text(item.get("code")), json.dumps(item.get("output"), ensure_ascii=False))
        else:
            reading.leave_out(f"content of the kind {kind[:40] or 'unknown'}")


def _add_tagged(turn: Turn, content: str) -> None:
    at = 0
    while (opening := _OPENING.search(content, at)) and (end := content.find(_CLOSING, opening.end())) >= 0:
        turn.say(content[at : opening.start()].strip("\n"))
        body, at = html.unescape(_SUMMARY.sub("", content[opening.end() : end])).strip(), end + len(_CLOSING)
        given = {name: _unquoted(html.unescape(value)) for name, value in re.findall(r'(\w+)="([^"]*)"', opening[2])}
        if opening[1] == "reasoning":
            turn.think(re.sub(r"^> ?", "", body, flags=re.MULTILINE))
        elif opening[1] == "tool_calls":
            turn.call(given.get("name", ""), given.get("arguments", ""), given.get("result") or _unquoted(body))
        else:
            turn.call(opening[1], body, given.get("output", ""))
    turn.say(content[at:].lstrip("\n") if at else content)


def _unquoted(value: str) -> str:
    """It writes a text as a JSON string, and that as an attribute."""
    with suppress(ValueError, RecursionError):
        if isinstance(inner := json.loads(value), str):
            return inner
    return value
