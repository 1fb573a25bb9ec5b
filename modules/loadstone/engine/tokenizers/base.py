"""What the engine needs of a tokenizer, whichever library provides it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace

# Put inside a control token's spelling, it makes `encode` read that as plain text. A lone surrogate, because
# no valid text holds one.
LITERAL_MARK = "\ud800"
# What opens a model's reasoning, and what closes it. They stay in a reply, even where they are control tokens.
REASONING_BLOCKS = {"<think>": "</think>", "<thinking>": "</thinking>", "[THINK]": "[/THINK]"}
REASONING_TAGS = frozenset((*REASONING_BLOCKS, *REASONING_BLOCKS.values()))


@dataclass(frozen=True)
class TokenizerInfo:
    control_tokens: Mapping[str, int]
    named_tokens: Mapping[str, str]  # bos_token and the like, for templates
    end_tokens: frozenset[int]
    automatic_bos: int | None  # the token that this tokenizer puts before every text, if any
    adds_first_space: bool  # SentencePiece's habit
    chat_template: str | None
    turn_gap: str = "\n"  # between the turns of a plain dialogue
    added_tokens: frozenset[str] = frozenset()  # found in a text before it is split, like control tokens, but shown
    tool_template: str | None = None  # for a model that has another template for chats with tools

    def with_template(self, template: str | None) -> "TokenizerInfo":
        return self if template is None else replace(self, chat_template=template, tool_template=None)


class Tokenizer(ABC):
    facts: TokenizerInfo

    @abstractmethod
    def split(self, text: str) -> list[int]:
        """The text's tokens, with control tokens recognised and none added."""

    @abstractmethod
    def piece(self, token: int) -> bytes:
        """The token's bytes in the middle of a text. A control token gives its spelling."""

    def split_inside(self, text: str) -> list[int]:
        """As in the middle of a text. At the start of one, it might gain a space."""
        anchor, anchored = self.split("\n"), self.split("\n" + text)
        return anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else self.split(text)

    def encode(self, text: str) -> list[int]:
        """A prompt's tokens. BOS comes once, whether the text, the tokenizer or both supply it."""
        first, *rest = text.split(LITERAL_MARK)
        tokens = [*self.split(first), *(token for part in rest for token in self.split_inside(part))]
        bos = self.facts.automatic_bos
        return tokens if bos is None or tokens[:1] == [bos] else [bos, *tokens]
