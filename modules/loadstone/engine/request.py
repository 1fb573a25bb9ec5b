"""The one path of every reply: a frozen request in; deltas, then exactly one `End` or `Failure`, out."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from loadstone.errors import LoadstoneError
from loadstone.extension.script import Script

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
    "dry_multiplier": (0, 100),
    "dry_base": (0, 100),
    "dry_allowed_length": (0, 2**31),
    "xtc_probability": (0, 1),
    "xtc_threshold": (0, 1),
    "mirostat_mode": (0, 2),
    "mirostat_tau": (0, 100),
    "mirostat_eta": (0, 100),
}
BREAKERS = "dry_sequence_breakers"
WHOLE_NUMBERS = ("top_k", "dry_allowed_length", "mirostat_mode")
# Each of these has no effect while the one that it names is 0.
SWITCHED_BY = {
    "dry_base": "dry_multiplier", "dry_allowed_length": "dry_multiplier", BREAKERS: "dry_multiplier",
    "xtc_threshold": "xtc_probability", "mirostat_tau": "mirostat_mode", "mirostat_eta": "mirostat_mode",
}  # fmt: skip
RANDOM_SEED = -1  # as in llama.cpp, Ollama and text-generation-webui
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
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    mirostat_mode: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Sampling":
        """From values as JSON or a form holds them."""
        typed = dict(values)
        for name in typed.keys() & SAMPLING_RANGES.keys():
            if isinstance(typed[name], bool) or not isinstance(typed[name], int | float):
                raise LoadstoneError(f"{name} needs a number.")
            if name in WHOLE_NUMBERS and math.isfinite(typed[name]):
                typed[name] = int(typed[name])
        if typed.get("seed") == RANDOM_SEED:
            typed["seed"] = None
        if BREAKERS in typed:
            typed[BREAKERS] = parse_breakers(typed[BREAKERS])
        return cls(**typed)

    def __post_init__(self) -> None:
        for name, (lowest, highest) in SAMPLING_RANGES.items():
            if not lowest <= getattr(self, name) <= highest:
                raise LoadstoneError(f"{name} must be from {lowest} to {highest:,}, not {getattr(self, name)}.")
        if not all(math.isfinite(bias) and abs(bias) <= 100 for _, bias in self.logit_bias):
            raise LoadstoneError("Each logit_bias must be from -100 to 100.")


def parse_breakers(value: object) -> tuple[str, ...]:
    """From a list, or from quoted texts with commas between them, as text-generation-webui writes them."""
    try:
        if isinstance(value, str):
            value = json.loads(value if value.lstrip().startswith("[") else f"[{value.strip(', ')}]", strict=False)
        if isinstance(value, list | tuple) and len(value) <= MOST_STOP_STRINGS:
            "".join(value).encode()  # raises on anything that is not text
            return tuple(value)
    except (ValueError, TypeError, RecursionError):
        pass
    raise LoadstoneError(f'{BREAKERS} must be at most {MOST_STOP_STRINGS} quoted texts, such as "\\n", ":", "*".')


@dataclass(frozen=True)
class Grammar:
    source: str  # llguidance's
    after: str = ""  # it holds only once the reply has this in it
    is_optional: bool = False  # the reply need not come to that, and goes on freely after each match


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
    scripts: tuple[Script, ...] = ()  # the extensions whose logits hooks apply
    grammar: Grammar | None = None
    shown_tokens: frozenset[int] = frozenset()  # control tokens that stay in the text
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
    failed_scripts: tuple[tuple[str, str], ...] = ()  # extensions' names, each with what its logits hook raised
    stop_string: str | None = None  # the one that ended it

    @property
    def tokens_per_second(self) -> float | None:
        return (self.reply_tokens - 1) / self.reply_seconds if self.reply_seconds > 0 else None


@dataclass(frozen=True)
class Failure:
    error: LoadstoneError


Event = Waiting | Delta | End | Failure
