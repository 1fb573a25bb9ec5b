"""Chats and messages, as they are stored."""

from dataclasses import dataclass, field
from typing import Any, Literal

from loadstone.softprompts.mixing import Mix, Part

Status = Literal["streaming", "done", "stopped", "failed", "interrupted"]


@dataclass(frozen=True)
class ChatSettings:
    system_prompt: str = ""
    soft_prompt: str = ""
    sampling: dict[str, float] = field(default_factory=dict)  # empty: the model's own
    max_tokens: int | None = None
    seed: int | None = None
    stop: list[str] = field(default_factory=list)
    # What is done with the soft prompt. Without one, these have no effect.
    strength: float = 1.0
    blend_with: str = ""
    blend: float = 0.5
    stacked: list[str] = field(default_factory=list)

    @property
    def mix(self) -> Mix:
        if not self.soft_prompt:
            return ()
        first = Part(self.soft_prompt, self.strength, self.blend_with, self.blend)
        return first, *(Part(name, self.strength) for name in self.stacked)


@dataclass(frozen=True)
class Chat:
    id: str
    title: str
    settings: ChatSettings
    updated: float


@dataclass(frozen=True)
class Message:
    id: int
    chat_id: str
    parent_id: int | None
    role: Literal["user", "assistant"]
    content: str
    status: Status
    details: dict[str, Any]  # for a reply: what made it, its counts and speed, or its error
    versions: tuple[int, ...] = ()  # the ids of all messages with the same parent, oldest first
