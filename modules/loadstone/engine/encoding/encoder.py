"""What is asked of an encoder, and the little that a backend has to do for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from loadstone.engine.runtime import FloatArray, RuntimeFacts
from loadstone.tasks import Report

Input = str | tuple[int, ...]  # a text, or its token ids with the model's special tokens
MOST_VALUES = 2**24  # in the answer to one request
# The tokens of a batch. In llama.cpp all of them attend to each other, behind a mask, so a CPU wants few.
GGML_STEPS = {"cpu": 256, "gpu": 2048}
TORCH_STEPS = {"cpu": 1024, "gpu": 16384}


@dataclass(frozen=True)
class EncodeRequest:
    inputs: Sequence[Input]
    query: str | None = None  # for a reranker, which scores each input against it
    prompt: str = ""  # goes before each text, or before the query
    truncate: bool = False  # an input that is too long loses its end. Otherwise it is refused
    only_count: bool = False


@dataclass(frozen=True)
class Encoded:
    values: FloatArray  # for each input, its vector or its one logit
    lengths: list[int]  # in tokens, as they were read
    truncated: int = 0  # how many inputs


class Tokens(NamedTuple):
    """One input, as the transformer reads it."""

    ids: NDArray[np.int32]
    second: int  # where a pair's second segment begins, for a model with token types. Otherwise its length
    prompt: int = 0  # how many of its first tokens are left out of the pooling


@dataclass(frozen=True)
class Frame:
    """The special tokens that a tokenizer puts around a text, or around a pair of them."""

    before: tuple[int, ...] = ()
    between: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    first_keeps: int | None = None  # how many of `between` are of the first segment. None: there is no second

    def __len__(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


class FramingTokenizer(Protocol):
    single: Frame
    pair: Frame

    def split(self, texts: Sequence[str], *, plain: bool = False) -> list[list[int]]:
        """With no frame. If `plain`, the spelling of a special token is read as text."""


class Encoder(Protocol):
    """A batch holds up to `facts.sequences` inputs and `facts.step_tokens` tokens, or else one input."""

    facts: RuntimeFacts
    pads: bool  # each input of a batch costs as much as the longest

    def run(self, batch: Sequence[Tokens]) -> list[FloatArray]:
        """For each input, its last hidden states [tokens, width]. A model that pools by itself gives one row."""


OpenEncoder = Callable[[Report], tuple[Encoder, FramingTokenizer]]
