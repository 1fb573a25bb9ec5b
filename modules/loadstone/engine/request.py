"""What the engine is asked for one reply."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from loadstone.engine.control_vector import ControlVector
from loadstone.engine.forwarded import Forwarded
from loadstone.engine.kv_prefix import KvPrefix
from loadstone.engine.pictures import PictureSegment
from loadstone.engine.sampling import Sampling
from loadstone.engine.soft_input import SoftInput, Steered
from loadstone.errors import LoadstoneError
from loadstone.extension.script import Script

# Token ids, embeddings as [count, hidden_size], or a part of a picture. The first may be any soft input.
Segment = tuple[int, ...] | SoftInput | PictureSegment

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
    scored_from: int = 1  # the first echoed token that gets a score. What comes before may be read from the cache
    starts_text: bool = False  # the reply opens a text, so a first space belongs to the tokenizer or the format
    speculation: bool = True  # if the model was loaded with it
    source: Forwarded | None = None  # in the place of the prompt, for a server that tokenizes
    scripts: tuple[Script, ...] = ()  # the extensions whose logits hooks apply
    grammar: Grammar | None = None
    thinking: Thinking = Thinking()
    shown_tokens: frozenset[int] = frozenset()  # control tokens that stay in the text
    boundaries: tuple[int, ...] = ()  # lengths of the prompt at which a later one is likely to differ, in rising order
    owner: str = ""  # the person. What the model has read for one is never reused for another
    group: str = ""  # the same for all the replies of one API request, which share one turn
    cache_folder: Path | None = None  # where what has been read may be kept on disk
    is_ahead: bool = False  # it only fills the cache, for a request that may come, and gives way to any other
    control_vector: ControlVector | None = None  # it moves here from the start of the prompt

    def __post_init__(self) -> None:
        if self.prompt and isinstance(first := self.prompt[0], Steered):
            object.__setattr__(self, "control_vector", first.vector)
            object.__setattr__(
                self, "prompt", self.prompt[1:] if first.front is None else (first.front, *self.prompt[1:])
            )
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
        if self.source is not None:
            return self.source.length
        return sum(map(len, self.prompt))

    @property
    def tokens(self) -> tuple[int, ...]:
        """Of all its text."""
        return sum((segment for segment in self.prompt if isinstance(segment, tuple)), ())

    @property
    def embeds(self) -> tuple[Segment, ...]:
        return tuple(segment for segment in self.prompt if isinstance(segment, np.ndarray | KvPrefix))

    @property
    def prefix(self) -> KvPrefix | None:
        return next((one for one in self.prompt[:1] if isinstance(one, KvPrefix)), None)

    def with_tokens(self, *segments: Segment) -> "Request":
        """In the place of its text and pictures, behind its embeddings."""
        return replace(self, prompt=(*self.embeds, *segments))
