"""Spells a request in OpenAI's terms, for a model on another server."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from loadstone.engine.forwarded import Forwarded
from loadstone.generation.dialects.dialect import HERMES, Dialect
from loadstone.generation.request import GenerationRequest
from loadstone.generation.tools import Toolbox, spelt_out, stop_strings
from loadstone.message import Image, Message, Part, Text
from loadstone.pictures import data_url

Json = dict[str, Any]

_PICTURE_TOKENS = 1000  # a guess, as models differ tenfold


def forwarded_text(request: GenerationRequest, text: str) -> Forwarded:
    fields: Json = {"prompt": text}
    if infill := request.infill:
        fields = {"prompt": infill.files_as_text() + text, "suffix": infill.suffix}
    return Forwarded(fields | _constraints(request), sum(map(_tokens, fields.values())))


def forwarded_chat(request: GenerationRequest, messages: Sequence[Message]) -> Forwarded:
    tools = request.tools
    native = _chat(messages, _constraints(request) | (_tools(tools) if tools else {}))
    if not (tools or any(message.is_tool_turn for message in messages)) or (tools and tools.forced):
        return native
    described = [function.described for function in tools.functions] if tools else []
    stops = {"stop": stop_strings(Dialect(), tools)} if tools else {}
    return replace(native, without_tools=_chat(spelt_out(messages, described, HERMES), _constraints(request) | stops))


def readable(forwarded: Forwarded) -> str:
    """What is sent, as a chat's details show it. A picture's data is left out."""
    messages = [
        message | {"content": [part if "text" in part else {"type": part["type"]} for part in message["content"]]}
        if isinstance(message["content"], list)
        else message
        for message in forwarded.fields["messages"]
    ]
    tools = forwarded.fields.get("tools")
    return json.dumps({"tools": tools, "messages": messages} if tools else messages, indent=2, ensure_ascii=False)


def _chat(messages: Sequence[Message], fields: Json) -> Forwarded:
    texts = [message.content + "".join(json.dumps(call.arguments) for call in message.calls) for message in messages]
    texts += map(json.dumps, fields.get("tools", ()))
    length = sum(map(_tokens, texts)) + _PICTURE_TOKENS * sum(len(message.images) for message in messages)
    return Forwarded({"messages": [*_messages(messages)], **fields}, length)


def _messages(messages: Sequence[Message]) -> Iterator[Json]:
    for are_results, run in groupby(messages, lambda message: message.result is not None):
        if not are_results:
            yield from map(_message, run)
            continue
        pictures: list[Part] = []
        for message in run:
            assert message.result
            yield {"role": "tool", "tool_call_id": message.result.call_id, "content": message.content}
            pictures += message.images
        if pictures:  # a tool's message holds text alone, and nothing may come between a turn's results
            yield _message(Message("user", parts=pictures))


def _message(message: Message) -> Json:
    spelt: Json = {"role": message.role, "content": message.content}
    if message.images:
        spelt["content"] = [
            {"type": "text", "text": part.text}
            if isinstance(part, Text)
            else {"type": "image_url", "image_url": {"url": data_url(part)}}
            for part in message.parts
            if isinstance(part, Image) or (isinstance(part, Text) and part.text)
        ]
    for call in message.calls:
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        spelt.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    if message.calls and message.reasoning:  # models that reason between calls need it back
        spelt["reasoning_content"] = message.reasoning
    return spelt


def _tools(tools: Toolbox) -> Json:
    """Not every server can be told which function to call, so it is given only those that it may."""
    functions = [one.described | ({"strict": True} if one.is_strict else {}) for one in tools.callable]
    fields: Json = {"tools": [{"type": "function", "function": function} for function in functions]}
    fields |= {"tool_choice": "required"} if tools.forced else {}
    return fields if tools.parallel else fields | {"parallel_tool_calls": False}


def _constraints(request: GenerationRequest) -> Json:
    if request.gbnf:
        return {"grammar": request.gbnf}
    if request.schema is None or (request.tools and request.tools.forced):
        return {}
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": request.schema}}}


def _tokens(text: str) -> int:
    return 8 + len(text.encode(errors="replace")) // 3
