"""LM Studio's `.conversation.json` files. Each message has versions, and a reply is a list of steps."""

import json
from contextlib import suppress

from loadstone.chat.importers.reading import Reading
from loadstone.chat.importers.turns import (
    Json,
    Turn,
    is_on,
    listed,
    mapping,
    mappings,
    moment,
    place,
    sampling_of,
    text,
    threaded,
)

_SAMPLING = {
    "temperature": "temperature", "topKSampling": "top_k", "topPSampling": "top_p", "minPSampling": "min_p",
    "repeatPenalty": "repetition_penalty", "llama.presencePenalty": "presence_penalty",
    "llama.frequencyPenalty": "frequency_penalty", "llama.xtcProbability": "xtc_probability",
    "llama.xtcThreshold": "xtc_threshold",
}  # fmt: skip


def is_lm_studio(value: Json) -> bool:
    return "usePerChatPredictionConfig" in value or any("versions" in one for one in mappings(value.get("messages")))


def from_lm_studio(chat: Json, reading: Reading) -> Json:
    fields = _fields(chat)
    rows, system = [], [text(fields.pop("systemPrompt", "")) or text(chat.get("systemPrompt"))]
    for message in mappings(chat.get("messages")):
        if not (versions := mappings(message.get("versions"))):
            reading.leave_out("messages with no version")
            continue
        chosen = place(message.get("currentlySelected", 0), len(versions))
        if versions[chosen].get("role") == "system":
            system.append(_turn(versions[chosen], reading).filed(0, None)["content"])
        else:
            rows.append(([_turn(version, reading) for version in versions], chosen))
    stop = [one for one in map(text, listed(fields.pop("stopStrings", None))) if one]
    sampling, unused = sampling_of(fields, _SAMPLING)
    for key in unused:
        reading.leave_out(f"the setting {key[:60]}")
    created = moment(chat.get("createdAt"))
    times = [created, moment(chat.get("userLastMessagedAt")), moment(chat.get("assistantLastMessagedAt"))]
    return threaded(rows) | {
        "source": f"lm-studio:{created}" if created else "", "title": text(chat.get("name")),
        "pinned": is_on(chat.get("pinned")), "created": created, "updated": max(filter(None, times), default=None),
        "settings": {"system_prompt": "\n\n".join(filter(None, system)), "sampling": sampling, "stop": stop},
    }  # fmt: skip


def _fields(chat: Json) -> Json:
    """The chat's own settings, without those whose box is not ticked."""
    fields = {}
    for one in mappings(mapping(chat.get("perChatPredictionConfig")).get("fields")):
        value = one.get("value")
        if isinstance(value, dict) and "checked" in value:
            value = value.get("value") if is_on(value["checked"]) else None
        fields[text(one.get("key")).removeprefix("llm.prediction.")] = value
    return fields


def _turn(version: Json, reading: Reading) -> Turn:
    turn, calls = Turn("user" if version.get("role") == "user" else "assistant"), dict[str, Json]()
    turn.model = text(mapping(version.get("senderInfo")).get("senderName"))
    for step in mappings(version.get("steps")) or [version]:
        turn.model = text(mapping(step.get("genInfo")).get("identifier")) or turn.model
        turn.created = turn.created or moment(text(step.get("stepIdentifier")).partition("-")[0])
        add_text = turn.think if mapping(step.get("style")).get("type") == "thinking" else turn.say
        add_text(text(step.get("content")))
        for part in mappings(step.get("content")):
            kind, call_id = text(part.get("type")), text(part.get("toolCallRequestId") or part.get("callId"))
            if kind == "text":
                add_text("" if is_on(part.get("isStructural")) else text(part.get("text")))
            elif kind == "file":
                identifier = text(part.get("fileIdentifier") or part.get("identifier"))
                turn.files.append(reading.file(text(part.get("name")) or identifier or "File", identifier))
            elif kind == "toolCallRequest":
                calls[call_id] = turn.call(text(part.get("name")), part.get("parameters"))
            elif kind == "toolCallResult":
                call = calls.get(call_id) or turn.call(text(part.get("name")), "")
                call["result"] = _result(text(part.get("content")))
            else:
                reading.leave_out(f"content of the kind {kind[:40] or 'unknown'}")
    return turn


def _result(content: str) -> str:
    """An MCP server's is a list of parts, in JSON."""
    with suppress(ValueError, RecursionError):
        if (parts := mappings(json.loads(content))) and all(part.get("type") == "text" for part in parts):
            return "\n".join(text(part.get("text")) for part in parts)
    return content
