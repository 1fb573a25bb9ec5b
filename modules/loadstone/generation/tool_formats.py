"""How a model is told of a client's tools, and how it writes its calls."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from loadstone.engine.tokenizers.base import TokenizerInfo
from loadstone.extension.tools import CALL, END_OF_CALL, instructions, response_text
from loadstone.generation.sandbox import TemplateError, TemplateSandbox
from loadstone.generation.templates import Call, ToolTurn, Turn, render_chat

_NAME, _KEY, _ID = "probe_function", "probe_argument", "probeid00"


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


@dataclass(frozen=True)
class CallFormat:
    """A call is a JSON object with a name and arguments, between these."""

    opening: str = f"{CALL}\n"  # empty: a reply that is a call has nothing else in it
    closing: str = f"\n{END_OF_CALL}"
    arguments_key: str = "arguments"
    is_native: bool = False

    @property
    def marker(self) -> str:
        return self.opening.strip()


GENERIC = CallFormat()


def own_format(sandbox: TemplateSandbox, tokenizer: TokenizerInfo) -> CallFormat:
    """Found by having the template write a call. If it lists no tools, or writes no JSON, the generic format."""
    if "tools" not in (tokenizer.chat_template or ""):
        return GENERIC
    tools = [Function(_NAME, "", {"properties": {_KEY: {"type": "string", "description": ""}}}).described]
    asked, call = Turn("user", "Question"), ToolTurn("assistant", "", (Call(_ID, _NAME, {_KEY: "value"}),))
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


def in_generic_format(turns: Sequence[Turn], functions: Sequence[Function]) -> list[Turn]:
    """As plain messages, which any template takes."""
    plain: list[Turn] = []
    for before, turn in zip([None, *turns], turns, strict=False):
        if not isinstance(turn, ToolTurn):
            plain.append(turn)
        elif turn.calls:
            calls = (
                json.dumps({"name": one.name, "arguments": one.arguments}, ensure_ascii=False) for one in turn.calls
            )
            parts = [turn.content, *(GENERIC.opening + call + GENERIC.closing for call in calls)]
            plain.append(Turn("assistant", "\n".join(filter(None, parts))))
        else:
            earlier = [plain.pop().content] if isinstance(before, ToolTurn) and not before.calls else []
            plain.append(Turn("user", "\n".join([*earlier, response_text(turn.content)])))
    if not functions:
        return plain
    system = [plain.pop(0).content] if plain and plain[0].role == "system" else []
    return [Turn("system", "\n\n".join([*system, instructions([one.described for one in functions])])), *plain]
