"""The items that a conversation is made of in the Responses protocol, and the messages that they come to."""

import base64
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby, takewhile
from typing import Any, Literal

from pydantic import BaseModel

from loadstone.api.content import Content, ContentReader
from loadstone.api.openai.bodies import CallBody, Invocation
from loadstone.api.responses.tools import CUSTOM_ARGUMENT, ResponsesTool, flat_name
from loadstone.errors import LoadstoneError
from loadstone.message import Message, Part, Reasoning, ToolCall

_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}
_SEAL = "loadstone.1."


class Item(BaseModel):
    type: str | None = None
    id: str | None = None
    status: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    summary: list[dict[str, Any]] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: Content = None
    tools: list[ResponsesTool] | None = None

    @property
    def kind(self) -> str:
        return self.type or ("item_reference" if self.id and not self.role else "message")

    @property
    def is_the_models(self) -> bool:
        return self.kind in ("reasoning", *_CALLS) or (self.kind, self.role) == ("message", "assistant")

    def completed(self) -> "Item":
        """With what a client may leave out, and expects when it reads the item back."""
        known: dict[str, Any] = {"type": self.kind, "id": self.id or new_id(self.kind)}
        if isinstance(self.content, str):
            form = {"type": "output_text", "annotations": []} if self.role == "assistant" else {"type": "input_text"}
            known["content"] = [{**form, "text": self.content}]
        return self.model_copy(update=known | {"status": self.status or "completed"})


def new_id(kind: str) -> str:
    return f"{_ID_PREFIXES.get(kind, 'item')}_{uuid.uuid4().hex}"


def sealed(reasoning: str) -> str:
    """For `encrypted_content`, in which a client that stores nothing sends reasoning back. It is no secret here."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def messages_of(instructions: str | None, items: Sequence[Item]) -> list[Message]:
    """The system texts at the start become one, as most templates take no more."""
    messages = [*([Message("system", instructions)] if instructions else []), *_turns(items)]
    opening = [message.content for message in takewhile(lambda message: message.role == "system", messages)]
    return [Message("system", "\n\n".join(opening)), *messages[len(opening) :]] if opening else messages


def _turns(items: Sequence[Item]) -> Iterator[Message]:
    reader, called = ContentReader(), set[str]()
    said = (item for item in items if item.kind != "additional_tools")
    for is_the_models, run in groupby(said, lambda item: item.is_the_models):
        if is_the_models:
            reply = _reply([*run], reader)
            called |= {call.id for call in reply.calls}
            yield reply
        else:
            yield from (_turn(item, reader, called) for item in run)


def _turn(item: Item, reader: ContentReader, called: set[str]) -> Message:
    if item.kind in _RESULTS:
        if item.call_id and item.call_id not in called:
            raise LoadstoneError(
                f"No call has the `call_id` '{item.call_id[:80]}'. Put the call before its output in `input`, or give "
                "`previous_response_id`."
            )
        return reader.result(item.call_id or item.name or "", item.output)
    if item.kind != "message":
        raise LoadstoneError(
            f"An item of the type '{item.kind[:64]}' cannot be read. `input` may hold messages, reasoning, and the "
            "calls and outputs of functions and custom tools."
        )
    if item.role is None or item.content is None:
        raise LoadstoneError("A message in `input` needs a `role` and a `content`.")
    return reader.message("user" if item.role == "user" else "system", item.content)


def _reply(items: Sequence[Item], reader: ContentReader) -> Message:
    """One turn, from its reasoning, its text and each of its calls."""
    texts = [reader.message("assistant", item.content).content for item in items if item.kind == "message"]
    thoughts = [_thought(item) for item in items if item.kind == "reasoning"]
    calls = [_call(item) for item in items if item.kind in _CALLS]
    parts: list[Part] = [*map(Reasoning, filter(None, thoughts)), *calls]
    return Message("assistant", "\n\n".join(filter(None, texts)), parts)


def _thought(item: Item) -> str:
    """What another server has encrypted means nothing to a model here."""
    if item.encrypted_content and item.encrypted_content.startswith(_SEAL):
        with suppress(ValueError):
            return base64.b64decode(item.encrypted_content.removeprefix(_SEAL)).decode()
    if isinstance(parts := item.content or item.summary or [], str):
        return parts
    return "\n\n".join(part["text"] for part in parts if isinstance(part.get("text"), str))


def _call(item: Item) -> ToolCall:
    if not item.name:
        raise LoadstoneError(f"A {item.kind} in `input` needs a `name`.")
    arguments = item.arguments if item.kind == "function_call" else {CUSTOM_ARGUMENT: item.input or ""}
    function = Invocation(name=flat_name(item.namespace, item.name), arguments=arguments)
    return CallBody(id=item.call_id, function=function).call()
