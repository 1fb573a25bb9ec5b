"""A reply's calls of the tools that Loadstone runs itself: as they are stored, and as the model reads them again."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, Self

from loadstone.files import whole_text
from loadstone.generation.dialects.dialect import CallFormat
from loadstone.generation.parser import split_reasoning
from loadstone.generation.tools import response_text
from loadstone.message import Image, Message, Reasoning, Text, ToolCall, ToolResult
from loadstone.units import format_number

# A reply that has been stopped, or cut short by a restart, may end with a call that is "waiting" or "running".
CallStatus = Literal["waiting", "running", "done", "failed", "refused"]
PictureReader = Callable[[str], Image]  # by its digest

_UNANSWERED = {
    "waiting": "This call was not made: the user did not approve it.",
    "running": "This call was cut short. It may or may not have had its effect.",
    "refused": "The user refused this call. Do not make it again unless they ask.",
}


@dataclass(frozen=True)
class ToolUse:
    name: str  # as the model knows it. Empty if what it wrote was no call
    arguments: str  # JSON, or else what it wrote
    result: str = ""
    at: int = 0  # how much of the reply's text came before it
    reasoning: str = ""  # what the model thought on reading the result
    status: CallStatus = "done"
    server: str = ""  # the MCP server whose tool it is
    tool: str = ""  # its name there
    pictures: Sequence[str] = ()  # the result's, by their digests
    seen: int | None = None  # how many of the result's characters fitted in the context, if not all

    @classmethod
    def all_in(cls, details: Mapping[str, Any]) -> tuple[Self, ...]:
        """Of a stored reply."""
        known = [one.name for one in fields(cls)]
        return tuple(cls(**{key: use[key] for key in known if key in use}) for use in details.get("tool_calls", ()))

    @property
    def stored(self) -> dict[str, Any]:
        return asdict(self) | {"pictures": [*self.pictures]}

    @property
    def parsed_arguments(self) -> dict[str, Any] | None:
        """None for an attempt that was no call."""
        with suppress(ValueError, RecursionError):
            arguments = json.loads(whole_text(json.dumps(json.loads(self.arguments), ensure_ascii=False)))
            if self.name and isinstance(arguments, dict):
                return arguments
        return None

    def answer(self, call_id: str, picture: PictureReader | None) -> Message:
        """With no `picture`, the model cannot see."""
        lines = [_UNANSWERED.get(self.status) or self.result[: self.seen]]
        if self.seen is not None:
            lines.append(f"[Cut here. Only {self.seen} of the result's {len(self.result)} characters fit.]")
        if self.pictures and not picture:
            lines.append(f"[The result has {format_number(len(self.pictures), 'picture')}, which you cannot see.]")
        images = map(picture, self.pictures) if picture else ()
        return Message("user", parts=[ToolResult(call_id, "\n".join(filter(None, lines))), *images])


def reply_turns(
    text: str, uses: Sequence[ToolUse], place: int, picture: PictureReader | None, form: CallFormat | None = None
) -> Iterator[Message]:
    """A reply as several messages: each call, its result, and the rest. `place` counts the messages before it.

    An attempt that was no call is left out, unless there is a `form` in which to write it again.
    """
    start, thought = 0, ""  # only the first part of its reasoning is in its text
    for number, use in enumerate(uses):
        end, call_id = max(start, use.at), f"call_{place}_{number}"
        said = text[start:end].lstrip() if start else text[:end]
        if (arguments := use.parsed_arguments) is not None:
            yield _reply(said, thought, ToolCall(call_id, use.name, arguments))
            yield use.answer(call_id, picture)
        elif form:  # no template can show it as a call
            written = form.spelt(ToolCall(call_id, "", {"written": use.arguments}))
            yield Message("assistant", split_reasoning(said).answer + written)
            yield Message("user", response_text(use.result))
        else:
            continue
        start, thought = end, use.reasoning
    if (rest := _reply(text[start:].lstrip() if start else text, thought)).content:
        yield rest


def _reply(text: str, thought: str, *calls: ToolCall) -> Message:
    parts = split_reasoning(text)
    reasoning = [Reasoning(thought)] if (thought := parts.reasoning or thought) else []
    return Message("assistant", parts=[*reasoning, Text(parts.answer), *calls])
