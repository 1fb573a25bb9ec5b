"""Chats and messages, as they are stored."""

from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["streaming", "done", "stopped", "failed", "interrupted"]


@dataclass(frozen=True)
class ChatSettings:
    system_prompt: str = ""
    soft_prompt: str = ""
    sampling: dict[str, float] = field(default_factory=dict)  # empty: the model's own
    max_tokens: int | None = None
    seed: int | None = None
    stop: list[str] = field(default_factory=list)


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
