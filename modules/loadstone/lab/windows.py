"""The stretches of a text that a model is scored on."""

from dataclasses import dataclass

from loadstone.engine.recipes import VocabularySource
from loadstone.errors import LoadstoneError
from loadstone.tasks import Report


@dataclass(frozen=True)
class Windowing:
    window: int = 512  # tokens
    windows: int = 8  # at most
    skip: int = 0  # how many of each window's predictions are not scored, as they have little to go on

    def __post_init__(self) -> None:
        if self.windows < 1 or self.skip < 0 or self.window - self.skip < 3:
            raise LoadstoneError("There must be a window, and each must be at least 3 tokens longer than skip.")


@dataclass(frozen=True)
class Windows:
    tokens: list[list[int]]
    text_tokens: int
    pieces: dict[int, bytes]  # what each of those tokens spells


def cut_text(source: VocabularySource, name: str, text: str, how: Windowing, _: Report) -> Windows:
    """From the start of the text, end to end. As in llama-perplexity, a BOS takes each window's first place."""
    vocabulary = source.open()
    tokens, bos = vocabulary.encode(text), vocabulary.facts.automatic_bos
    if len(tokens) < how.window:
        raise LoadstoneError(
            f"{name} has {len(tokens):,} tokens, and one window takes {how.window:,}. "
            "Give more text, or a smaller window."
        )
    starts = range(0, len(tokens) - how.window + 1, how.window)[: how.windows]
    windows = [[tokens[at] if bos is None else bos, *tokens[at + 1 : at + how.window]] for at in starts]
    used = {token for window in windows for token in window}
    return Windows(windows, len(tokens), {token: vocabulary.piece(token) for token in used})


def spells_alike(source: VocabularySource, windows: Windows, size: int, _: Report) -> bool:
    vocabulary = source.open()
    return all(token < size and vocabulary.piece(token) == piece for token, piece in windows.pieces.items())
