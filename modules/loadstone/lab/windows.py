"""The stretches of a text that a model is scored on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from loadstone.errors import LoadstoneError
from loadstone.lab.options import WINDOWING, LabOptions, parse_options
from loadstone.runtimes.configs import TokenizerSource
from loadstone.runtimes.opening import open_tokenizer
from loadstone.tasks import Report


@dataclass(frozen=True)
class Windowing:
    window: int = LabOptions.window  # tokens
    windows: int = LabOptions.windows  # at most
    skip: int = LabOptions.skip  # how many of each window's predictions are not scored, as they have little to go on

    @classmethod
    def of(cls, given: Mapping[str, object]) -> Self:
        return cls(**parse_options("Measuring", WINDOWING, given))

    def __post_init__(self) -> None:
        if self.windows < 1 or self.skip < 0 or self.window - self.skip < 3:
            raise LoadstoneError("There must be a window, and each must be at least 3 tokens longer than skip.")


@dataclass(frozen=True)
class Text:
    name: str
    content: str
    windowing: Windowing


@dataclass(frozen=True)
class Windows:
    tokens: list[list[int]]
    text_tokens: int
    pieces: dict[int, bytes]  # what each of those tokens spells


def windows_of(tokens: list[int], length: int, bos: int | None) -> list[list[int]]:
    """Split tokens into whole windows of `length`. As in llama-perplexity, a BOS takes each window's first place."""
    starts = range(0, len(tokens) - length + 1, length)
    return [[tokens[at] if bos is None else bos, *tokens[at + 1 : at + length]] for at in starts]


def cut_text(source: TokenizerSource, text: Text, _: Report) -> Windows:
    tokenizer, name, windowing = open_tokenizer(source), text.name, text.windowing
    tokens = tokenizer.encode(text.content)
    if len(tokens) < windowing.window:
        raise LoadstoneError(
            f"{name} has {len(tokens):,} tokens, and one window takes {windowing.window:,}. "
            "Give more text, or a smaller window."
        )
    windows = windows_of(
        tokens[: windowing.window * windowing.windows], windowing.window, tokenizer.facts.automatic_bos
    )
    used = {token for window in windows for token in window}
    return Windows(windows, len(tokens), {token: tokenizer.piece(token) for token in used})


def spells_alike(source: TokenizerSource, windows: Windows, size: int, _: Report) -> bool:
    tokenizer = open_tokenizer(source)
    return all(token < size and tokenizer.piece(token) == piece for token, piece in windows.pieces.items())
