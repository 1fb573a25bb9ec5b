"""What the engine is asked for one reply."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from loadstone.engine.sampling import Sampling
from loadstone.errors import LoadstoneError
from loadstone.extension.script import Script

Segment = tuple[int, ...] | NDArray[np.float32]  # token ids, or embeddings as [count, hidden_size]

MOST_LOGPROBS = 100
MOST_STOP_STRINGS = 64
LONGEST_STOP_STRING = 1024


@dataclass(frozen=True)
class Grammar:
    source: str  # llguidance's
    after_reasoning: str = ""  # if there is one, reasoning is free, and this holds from where it ends
    # With any of these, the reply is free but for each match of the source, which begins with one of them.
    triggers: tuple[str, ...] = ()
    first_triggers: tuple[str, ...] = ()  # they count only at the start of the reply, or of its answer


@dataclass(frozen=True)
class ThinkingBlock:
    opening: str
    closing: str
    ending: str  # what is written for the model, to close it


@dataclass(frozen=True)
class Thinking:
    blocks: tuple[ThinkingBlock, ...] = ()  # with which the reply may start
    later_blocks: tuple[ThinkingBlock, ...] = ()  # that may follow straight after another
    opened: ThinkingBlock | None = None  # the prompt ends inside it
    budget: int | None = None  # the most tokens inside them all


@dataclass(frozen=True)
class Request:
    prompt: tuple[Segment, ...]
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None  # None: until the context is full
    stop: tuple[str, ...] = ()
    end_tokens: frozenset[int] = frozenset()
    logprobs: int | None = None  # how many alternatives to report with each token; None reports nothing
    echo: bool = False
    starts_text: bool = False  # the reply opens a text, so a first space belongs to the tokenizer or the format
    speculation: bool = True  # if the model was loaded with it
    source: str | tuple[tuple[str, str], ...] | None = None  # text, or roles and texts, for a server that tokenizes
    scripts: tuple[Script, ...] = ()  # the extensions whose logits hooks apply
    grammar: Grammar | None = None
    thinking: Thinking = Thinking()
    shown_tokens: frozenset[int] = frozenset()  # control tokens that stay in the text
    boundaries: tuple[int, ...] = ()  # lengths of the prompt at which a later one is likely to differ, in rising order
    owner: str = ""  # the person. What the model has read for one is never reused for another
    group: str = ""  # the same for all the replies of one API request, which share one turn

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.max_tokens < 0:
            raise LoadstoneError("max_tokens must be 0 or more.")
        if self.logprobs is not None and not 0 <= self.logprobs <= MOST_LOGPROBS:
            raise LoadstoneError(f"logprobs must be from 0 to {MOST_LOGPROBS}.")
        if len(self.stop) > MOST_STOP_STRINGS or any(len(text) > LONGEST_STOP_STRING for text in self.stop):
            raise LoadstoneError(
                f"Give at most {MOST_STOP_STRINGS} stop strings, of at most {LONGEST_STOP_STRING:,} characters each."
            )

    @property
    def length(self) -> int:
        if self.source is not None:  # a guess on the high side
            texts = [self.source] if isinstance(self.source, str) else [text for _, text in self.source]
            return sum(8 + len(text.encode(errors="replace")) // 3 for text in texts)
        return sum(map(len, self.prompt))

    @property
    def tokens(self) -> tuple[int, ...]:
        """Of all its text."""
        return sum((segment for segment in self.prompt if isinstance(segment, tuple)), ())

    @property
    def embeds(self) -> tuple[Segment, ...]:
        return tuple(segment for segment in self.prompt if not isinstance(segment, tuple))

    def with_tokens(self, tokens: tuple[int, ...]) -> "Request":
        """In the place of its text, behind its embeddings."""
        return replace(self, prompt=(*self.embeds, tokens))
