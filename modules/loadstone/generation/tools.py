"""The tools that a model may call, and how it is told of them where its template does not do that."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from loadstone.errors import LoadstoneError
from loadstone.generation.dialects.dialect import CallFormat, Dialect, Literals
from loadstone.message import Message, Reasoning, Text, ToolCall

RESPONSE_TAGS = ("<tool_response>", "</tool_response>")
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


def stop_strings(dialect: Dialect, tools: Toolbox) -> tuple[str, ...]:
    """For a reply that no grammar ends."""
    form = dialect.calls
    is_own = form.last_tag and not any(form.last_tag in text for text in dialect.marks(with_calls=False))
    # Past its last call, a model that has only been told of the format goes on to make up the result.
    made_up = () if form.has_results else tuple(form.last_tag + gap + RESPONSE_TAGS[0] for gap in ("", "\n", "\n\n"))
    return (*made_up, form.last_tag) if is_own and not tools.parallel else made_up


def spelt_out(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], form: CallFormat) -> list[Message]:
    """Whatever the template would leave out of the tools, their calls and their results goes into messages' text."""
    plain: list[Message] = []
    for before, message in zip([None, *messages], messages, strict=False):
        if message.calls and not form.is_written:
            text = "\n".join(filter(None, [message.content, form.spelt(*message.calls)]))
            plain.append(Message("assistant", text, [part for part in message.parts if isinstance(part, Reasoning)]))
        elif message.result and not form.has_results:
            earlier = [plain.pop()] if before and before.result else []
            text = "\n".join([*(one.content for one in earlier), response_text(message.content)])
            plain.append(
                Message("user", parts=[Text(text), *(image for one in (*earlier, message) for image in one.images)])
            )
        else:
            plain.append(message)
    if form.is_listed or not tools:
        return plain
    system = [plain.pop(0).content] if plain and plain[0].role == "system" else []
    return [Message("system", "\n\n".join([*system, _instructions(tools, form)])), *plain]


def response_text(result: str) -> str:
    return f"\n{result}\n".join(RESPONSE_TAGS)


def correction(form: CallFormat) -> str:
    """The result of what was meant as a call, and is none."""
    if isinstance(form.arguments, Literals) and form.arguments.is_json:
        return 'Error: write one call, as JSON with "name" and "arguments".'
    return f"Error: write one call, like this:\n{form.spelt(ToolCall('', 'function_name', {'name': 'value'}))}"


def _instructions(tools: Sequence[Mapping[str, Any]], form: CallFormat) -> str:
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
        f"{form.spelt(ToolCall('', first['name'], arguments))}\n"
        "and you will be given its result."
    )
