"""How a model is told of tools, and how it writes its calls."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from loadstone.engine.tokenizers.base import TokenizerInfo
from loadstone.errors import LoadstoneError
from loadstone.generation.sandbox import TemplateError, TemplateSandbox
from loadstone.generation.templates import render_chat
from loadstone.message import Message, ToolCall

_NAME, _KEY, _ID = "probe_function", "probe_argument", "probeid00"
_SAMPLES = {"string": "text", "integer": 1, "number": 1.5, "boolean": True, "array": [], "object": {}}


@dataclass(frozen=True)
class Function:
    name: str
    description: str
    parameters: Mapping[str, Any]  # a JSON schema
    is_strict: bool = False

    @property
    def described(self) -> dict[str, Any]:
        parameters = {"type": "object", "properties": {}, **self.parameters}  # templates count on both
        return {"name": self.name, "description": self.description, "parameters": parameters}

    @property
    def closed_schema(self) -> dict[str, Any]:
        """JSON Schema allows arguments that it does not list, which no function wants."""
        schema: dict[str, Any] = self.described["parameters"]
        return ({} if schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"} else {"additionalProperties": False}) | schema


@dataclass(frozen=True)
class Toolbox:
    functions: tuple[Function, ...]
    forced: tuple[str, ...] = ()  # the reply must be a call of one of these
    parallel: bool = True

    def __post_init__(self) -> None:
        names = [function.name for function in self.functions]
        if len({*names}) < len(names):
            raise LoadstoneError("Two of the tools have the same name. Give each its own.")
        if unknown := [name for name in self.forced if name not in names]:
            raise LoadstoneError(f"tool_choice names {unknown[0]}, which is not among the tools.")

    @property
    def callable(self) -> list[Function]:
        return [function for function in self.functions if function.name in self.forced or not self.forced]


@dataclass(frozen=True)
class CallFormat:
    """A call is a JSON object with a name and arguments, between these."""

    opening: str = "<tool_call>\n"  # empty: a reply that is a call has nothing else in it
    closing: str = "\n</tool_call>"
    arguments_key: str = "arguments"
    is_native: bool = False

    @property
    def marker(self) -> str:
        return self.opening.strip()

    def spelt(self, call: ToolCall) -> str:
        if not call.name:
            return self.marker + str(call.arguments["written"]) + self.closing.strip()
        written = json.dumps({"name": call.name, self.arguments_key: call.arguments}, ensure_ascii=False)
        return self.opening + written + self.closing

    def call_head(self, name: str) -> str:
        """A grammar's literal for all of a call that comes before its arguments."""
        return json.dumps(f'{{"name": {json.dumps(name)}, "{self.arguments_key}": ')

    def stops(self, parallel: bool) -> tuple[str, ...]:
        # Past its last call, a model that has only been told of the format goes on to make up the result.
        made_up = () if self.is_native else tuple(f"</tool_call>{gap}<tool_response>" for gap in ("", "\n", "\n\n"))
        closing = self.closing.strip()
        return (*made_up, closing) if not parallel and closing.startswith("<") else made_up


GENERIC = CallFormat()


def own_format(sandbox: TemplateSandbox, tokenizer: TokenizerInfo) -> CallFormat:
    """Found by having the template write a call. If it lists no tools, or writes no JSON, the generic format."""
    if "tools" not in (tokenizer.chat_template or ""):
        return GENERIC
    tools = [Function(_NAME, "", {"properties": {_KEY: {"type": "string", "description": ""}}}).described]
    asked, call = Message("user", "Question"), Message("assistant", "", [ToolCall(_ID, _NAME, {_KEY: "value"})])
    try:
        prompt = render_chat(sandbox, tokenizer, [asked], tools=tools)
        whole = render_chat(sandbox, tokenizer, [asked, call], tools=tools)
    except TemplateError:
        return GENERIC
    start = whole.rfind("{", 0, max(0, whole.rfind(f'"{_NAME}"')))
    with suppress(ValueError, StopIteration):
        written, end = json.JSONDecoder().raw_decode(whole, max(0, start))
        key = next(key for key, value in written.items() if value == {_KEY: "value"})
        if _NAME in prompt and written.get("name") == _NAME:
            turn_start = prompt.rpartition("Question")[2].removesuffix("<think>\n")
            opening = re.sub(
                r"^<think>\s*</think>\s*", "", whole[:start].rpartition("Question")[2].removeprefix(turn_start)
            )
            after = whole[end:].removesuffix(turn_start)
            ends = (after.find(text) for text in tokenizer.control_tokens if not text.startswith("</t"))
            closing = after[: min((at for at in ends if at >= 0), default=None)]
            return CallFormat(opening.lstrip(), closing.rstrip(), key, is_native=True)
    return GENERIC


def in_generic_format(messages: Sequence[Message], functions: Sequence[Function]) -> list[Message]:
    """As plain messages, which any template takes."""
    plain: list[Message] = []
    for before, message in zip([None, *messages], messages, strict=False):
        if message.calls:
            parts = [message.content, *map(GENERIC.spelt, message.calls)]
            plain.append(Message("assistant", "\n".join(filter(None, parts))))
        elif message.result:
            earlier = [plain.pop().content] if before and before.result else []
            plain.append(Message("user", "\n".join([*earlier, response_text(message.content)])))
        else:
            plain.append(message)
    if not functions:
        return plain
    system = [plain.pop(0).content] if plain and plain[0].role == "system" else []
    return [Message("system", "\n\n".join([*system, _instructions([one.described for one in functions])])), *plain]


def response_text(result: str) -> str:
    return f"<tool_response>\n{result}\n</tool_response>"


def _instructions(tools: Sequence[Mapping[str, Any]]) -> str:
    """Each has a name, a description and a schema of its parameters."""
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    first = tools[0]  # a small model copies the example word for word, so it is a real call
    properties = first["parameters"]["properties"]
    arguments = {
        name: one.get("default", _SAMPLES.get(str(one.get("type"))))
        for name, one in (properties.items() if isinstance(properties, dict) else ())
        if isinstance(one, dict)
    }
    return (
        f"You can use these functions:\n<tools>\n{listed}\n</tools>\nTo call one, write, for example,\n"
        f"{GENERIC.spelt(ToolCall('', first['name'], arguments))}\n"
        "and you will be given its result."
    )
