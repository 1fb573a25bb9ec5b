"""Functions that a model may call. Every model is told of them in the same words, in Hermes's format."""

import copy
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, get_type_hints

from pydantic import ConfigDict, ValidationError, create_model

from loadstone.errors import LoadstoneError
from loadstone.extension import User
from loadstone.extension.enabled import Enabled
from loadstone.files import whole_text

CALL, END_OF_CALL = "<tool_call>", "</tool_call>"
_SAMPLES = {"string": "text", "integer": 1, "number": 1.5, "boolean": True, "array": [], "object": {}}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    result: str

    @property
    def response(self) -> str:
        return response_text(self.result)


def response_text(result: str) -> str:
    return f"<tool_response>\n{result}\n</tool_response>"


class Tool:
    def __init__(self, owner: Enabled, function: Callable[..., object]) -> None:
        self.owner, self.name, self._function = owner, function.__name__, function
        hints = get_type_hints(function, include_extras=True)
        parameters = inspect.signature(function).parameters
        self._user_arguments = [name for name in parameters if hints.get(name) is User]
        self._supplied: dict[str, User] = {}
        fields: dict[str, Any] = {
            name: (hints.get(name, Any), ... if one.default is one.empty else one.default)
            for name, one in parameters.items()
            if name not in self._user_arguments
        }
        self._arguments = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)
        schema = self._arguments.model_json_schema()
        for part in (schema, *schema["properties"].values()):  # they repeat the names, at a cost in tokens
            part.pop("title", None)
        self.description = {"name": self.name, "description": inspect.getdoc(function) or "", "parameters": schema}

    def for_user(self, user: User) -> Self:
        bound = copy.copy(self)
        bound._supplied = dict.fromkeys(self._user_arguments, user)
        return bound

    def run(self, arguments: object) -> str:
        try:
            checked = self._arguments.model_validate(arguments)
        except ValidationError as error:
            first = error.errors()[0]
            return f"Error in the arguments: {'.'.join(map(str, first['loc']))} {first['msg']}."
        with self.owner.guarded(f"its tool {self.name}"):
            result = self._function(**dict(checked), **self._supplied)
            return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)


def instructions(tools: Sequence[Mapping[str, Any]]) -> str:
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
        f"{CALL}\n{json.dumps({'name': first['name'], 'arguments': arguments})}\n{END_OF_CALL}\n"
        "and you will be given its result."
    )


def run_call(written: str, tools: Mapping[str, Tool], notes: list[str]) -> ToolCall:
    """A mistake in the call is its result, so that the model can try again."""
    try:
        call = json.loads(written)
        (call,) = call if isinstance(call, list) else [call]
        name, arguments = str(call["name"]), call.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, TypeError, KeyError, RecursionError):
        return ToolCall("", written.strip(), 'Error: write one call, as JSON with "name" and "arguments".')
    if name not in tools or not tools[name].owner.is_on:
        result = f"Error: there is no function named {name}."
    else:
        try:
            result = tools[name].run(arguments)
        except LoadstoneError as error:
            result = f"Error: {error}"
            notes += [] if tools[name].owner.is_on else [str(error)]
    return ToolCall(*map(whole_text, (name, json.dumps(arguments, ensure_ascii=False), result)))
