"""The Responses protocol's tools, all made into the plain functions that models know."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel, ConfigDict

from loadstone.api.openai.bodies import FunctionBody
from loadstone.errors import LoadstoneError
from loadstone.generation.tools import Function

CUSTOM_ARGUMENT = "input"  # a custom tool takes one text, which the model writes as this argument
_CUSTOM_SCHEMA = {"type": "object", "properties": {CUSTOM_ARGUMENT: {"type": "string"}}, "required": [CUSTOM_ARGUMENT]}


class ResponsesTool(BaseModel):
    model_config = ConfigDict(extra="allow")
    type: str = "function"
    name: str | None = None
    namespace: str | None = None  # where `tool_choice` names a tool
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None  # of a custom tool's text
    tools: list["ResponsesTool"] | None = None  # of a namespace

    @property
    def is_hosted(self) -> bool:
        """OpenAI runs it, or its models are trained for it, so it comes with no description."""
        return self.type not in ("function", "custom", "namespace")


@dataclass(frozen=True)
class Offered:
    function: Function  # as the model is told of it
    tool: ResponsesTool
    namespace: str | None


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def offered(tools: Sequence[ResponsesTool], namespace: str | None = None) -> Iterator[Offered]:
    for tool in tools:
        if tool.is_hosted:
            continue
        if not tool.name:
            raise LoadstoneError(f"A tool of the type {tool.type} needs its `name` beside its `type`.")
        if tool.type == "namespace":
            yield from offered(tool.tools or (), tool.name)
            continue
        name = flat_name(namespace, tool.name)
        body = FunctionBody(name=name, description=tool.description, parameters=tool.parameters, strict=tool.strict)
        yield Offered(
            _custom(body.as_function(), tool) if tool.type == "custom" else body.as_function(), tool, namespace
        )


def _custom(function: Function, tool: ResponsesTool) -> Function:
    description, form = function.description, tool.format or {}
    if grammar := form.get("definition"):
        description += f"\n\n`{CUSTOM_ARGUMENT}` must fit this {form.get('syntax')} grammar:\n{grammar}"
    return replace(function, description=description.strip(), parameters=_CUSTOM_SCHEMA)
