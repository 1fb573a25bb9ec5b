"""What comes of a request: deltas, then exactly one `End` or `Failure`."""

from dataclasses import dataclass
from typing import Literal

from loadstone.errors import LoadstoneError


@dataclass(frozen=True)
class TokenScore:
    """The model's own log-probability, before any penalty or temperature. None for a prompt's first token."""

    piece: bytes
    logprob: float | None
    alternatives: tuple[tuple[bytes, float], ...] = ()
    offset: int = 0  # where its text starts, in characters
    ids: tuple[int, ...] = ()  # the token's, and then the alternatives'. Another server tells none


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
    failed_scripts: tuple[tuple[str, str], ...] = ()  # extensions' names, each with what its logits hook raised
    reasoning_tokens: int = 0  # those of `reply_tokens` that were inside the reasoning
    stop_string: str | None = None  # the one that ended it

    @property
    def tokens_per_second(self) -> float | None:
        return (self.reply_tokens - 1) / self.reply_seconds if self.reply_seconds > 0 else None


@dataclass(frozen=True)
class Failure:
    error: LoadstoneError


Event = Waiting | Delta | End | Failure
