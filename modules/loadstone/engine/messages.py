"""The one path of every reply: a frozen request in; deltas, then exactly one `End` or `Failure`, out."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from loadstone.errors import LoadstoneError

# name -> lowest, highest
SAMPLING_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 100),
    "top_k": (0, 2**31),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "typical_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}
MOST_LOGPROBS = 100
MOST_STOP_STRINGS = 64
LONGEST_STOP_STRING = 1024


@dataclass(frozen=True)
class Sampling:
    """The defaults leave the model's distribution as it is."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, (lowest, highest) in SAMPLING_RANGES.items():
            if not lowest <= getattr(self, name) <= highest:
                raise LoadstoneError(f"{name} must be from {lowest} to {highest:,}, not {getattr(self, name)}.")
        if not all(math.isfinite(bias) and abs(bias) <= 100 for _, bias in self.logit_bias):
            raise LoadstoneError("Each logit_bias must be from -100 to 100.")


@dataclass(frozen=True)
class Request:
    tokens: tuple[int, ...]
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None  # None: until the context is full
    rows: NDArray[np.float32] | None = None  # [count, width], placed before the tokens
    stop: tuple[str, ...] = ()
    end_tokens: frozenset[int] = frozenset()
    logprobs: int | None = None  # how many alternatives to report with each token; None reports nothing
    echo: bool = False
    starts_text: bool = False  # the reply opens a text, so a first space belongs to the tokenizer or the format
    speculation: bool = True  # if the model was loaded with it
    source: str | tuple[tuple[str, str], ...] | None = None  # text, or roles and texts, for a server that tokenizes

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
        return len(self.tokens) + (0 if self.rows is None else len(self.rows))


@dataclass(frozen=True)
class TokenScore:
    """The model's own log-probability, before any penalty or temperature. None for a prompt's first token."""

    piece: bytes
    logprob: float | None
    alternatives: tuple[tuple[bytes, float], ...] = ()
    offset: int = 0  # where its text starts, in characters


@dataclass(frozen=True)
class Delta:
    text: str
    scores: tuple[TokenScore, ...] = ()
    echo: bool = False  # the prompt, not the reply


@dataclass(frozen=True)
class Waiting:
    """Why there is no text yet."""

    place: int  # in the queue, from 1. 0 once the request runs
    read: float = 0.0  # the share of the prompt


@dataclass(frozen=True)
class End:
    reason: Literal["stop", "length", "cancelled"]
    prompt_tokens: int
    cached_tokens: int
    reply_tokens: int
    first_token_seconds: float
    reply_seconds: float  # from the first token to the last
    seed: int
    guessed_tokens: int = 0
    guessed_right: int = 0

    @property
    def tokens_per_second(self) -> float | None:
        return (self.reply_tokens - 1) / self.reply_seconds if self.reply_seconds > 0 else None


@dataclass(frozen=True)
class Failure:
    error: LoadstoneError


Event = Waiting | Delta | End | Failure
