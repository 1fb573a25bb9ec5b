"""Chats and messages, as they are stored."""

from dataclasses import dataclass, field
from typing import Any, Literal

from loadstone.errors import NotFoundError
from loadstone.generation.parser import split_reasoning
from loadstone.softprompts.mixing import Mix, Part

Status = Literal["streaming", "done", "stopped", "failed", "interrupted"]


@dataclass(frozen=True)
class ChatSettings:
    system_prompt: str = ""
    soft_prompt: str = ""
    sampling: dict[str, Any] = field(default_factory=dict)  # empty: the model's own
    max_tokens: int | None = None
    seed: int | None = None
    stop: list[str] = field(default_factory=list)
    # What is done with the soft prompt. Without one, these have no effect.
    strength: float = 1.0
    blend_with: str = ""
    blend: float = 0.5
    stacked: list[str] = field(default_factory=list)
    character: str = ""  # its id
    reply_start: str = ""
    thinking: bool = True  # where the template has a switch for it
    reasoning_effort: str = ""  # where the template takes one. Empty: its own default
    thinking_budget: int | None = None
    tools: list[str] = field(default_factory=list)  # the names of MCP servers, or "server/tool" for one of its tools
    model: str = ""  # the one that answers, which is loaded if need be. Empty: the current one
    strengths: dict[str, float] = field(default_factory=dict)  # of those in the mix that do not go by `strength`

    @property
    def mix(self) -> Mix:
        if not self.soft_prompt:
            return ()
        own = self.strengths
        first = Part(self.soft_prompt, own.get(self.soft_prompt, self.strength), self.blend_with, self.blend)
        return first, *(Part(name, own.get(name, self.strength)) for name in self.stacked)


@dataclass(frozen=True)
class Chat:
    id: str
    title: str
    settings: ChatSettings
    updated: float
    pinned: bool = False
    comparing: bool = False
    project_id: str | None = None


@dataclass(frozen=True)
class Attachment:
    name: str
    text: str
    tokens: int = 0
    pictures: list[str] = field(default_factory=list)  # their digests. A scanned PDF has one for each page

    @property
    def for_model(self) -> str:
        return f"<file name={self.name!r}>\n{self.text}\n</file>" if self.text else ""


@dataclass(frozen=True)
class StoredMessage:
    id: int
    chat_id: str
    parent_id: int | None
    role: Literal["user", "assistant"]
    content: str
    status: Status
    details: dict[str, Any]  # for a reply: what made it, its counts and speed, or its error
    versions: tuple[int, ...] = ()  # the ids of all messages with the same parent, oldest first
    origin_id: int | None = None  # the message that this is a copy of, if it follows an edit

    @property
    def own_words(self) -> str:
        """As the model reads or wrote them. An extension may have made that differ from what is shown."""
        return str(self.details.get("for_model", self.content))

    @property
    def for_model(self) -> str:
        if self.role == "assistant":
            return split_reasoning(self.own_words).answer
        files = [Attachment(**one).for_model for one in self.details.get("attachments", ())]
        return "\n\n".join(filter(None, [*files, self.own_words]))


@dataclass(frozen=True)
class Trace:
    """What went into a reply, and how sure the model was of each token."""

    prompt: str = ""
    beginning: str = ""  # the part of the reply that the model was given
    # Each token's bytes as Latin-1, and its log-probability; then the same for its alternatives.
    tokens: list[list[tuple[str, float]]] = field(default_factory=list)
    controls: list[str] = field(default_factory=list)  # those of them that are no text, such as the end of a turn

    def up_to(self, place: int, choice: int) -> str:
        """The reply as far as that token, with one of its alternatives in its place."""
        if not (0 <= place < len(self.tokens) and 0 <= choice < len(self.tokens[place])):
            raise NotFoundError("That reply has no such token.")
        pieces = [*(token[0][0] for token in self.tokens[:place]), self.tokens[place][choice][0]]
        text = (
            "".join(piece for piece in pieces if piece not in self.controls).encode("latin-1").decode(errors="ignore")
        )
        return self.beginning + text if self.beginning else text.removeprefix(" ")
