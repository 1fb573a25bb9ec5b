"""A message of typed parts. The store, the protocols, the extensions' hooks and the templates all use it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import Any, Literal

Role = Literal["system", "user", "assistant"]


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    """It goes back to the template, which keeps it where its model was trained with it: mostly between tool calls."""

    text: str


@dataclass(frozen=True)
class Image:
    data: bytes = field(repr=False)  # a PNG, JPEG, WebP or GIF file

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class ToolResult:
    """It has a message of its own, in the user's role. Pictures that the tool gave follow it there."""

    call_id: str
    text: str


Part = Text | Reasoning | Image | ToolCall | ToolResult


@dataclass(frozen=True, init=False)
class Message:
    role: Role
    parts: tuple[Part, ...]

    def __init__(self, role: Role, content: str | None = None, parts: Sequence[Part] = ()) -> None:
        """`content` takes the place of the text in `parts`, so `dataclasses.replace` can change that alone."""
        texts = [part.text for part in parts if isinstance(part, Text)]
        if content is not None and parts and isinstance(parts[0], ToolResult):
            parts = [replace(parts[0], text=content), *(part for part in parts if isinstance(part, Image))]
        elif content is not None and (not texts or content != "".join(texts)):
            pictures_first = [*takewhile(lambda part: isinstance(part, Image), parts)]
            rest = (part for part in parts[len(pictures_first) :] if not isinstance(part, Text))
            parts = [*pictures_first, Text(content), *rest]
        object.__setattr__(self, "role", role)
        object.__setattr__(self, "parts", tuple(parts))

    @property
    def content(self) -> str:
        """What the model reads as text."""
        return "".join(part.text for part in self.parts if isinstance(part, Text | ToolResult))

    @property
    def reasoning(self) -> str:
        return "\n\n".join(part.text for part in self.parts if isinstance(part, Reasoning))

    @property
    def images(self) -> list[Image]:
        return [part for part in self.parts if isinstance(part, Image)]

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def result(self) -> ToolResult | None:
        return next((part for part in self.parts if isinstance(part, ToolResult)), None)

    @property
    def is_tool_turn(self) -> bool:
        return bool(self.calls or self.result)

    def with_content(self, content: str) -> "Message":
        return Message(self.role, content, self.parts)
