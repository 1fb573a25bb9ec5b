"""Finds the examples that a run has trained on, though their case, spacing or cut into passages may differ."""

import re
from collections.abc import Iterable, Iterator

from loadstone.training.examples import Example

_STRETCH = 48  # letters: about ten words, which two texts seldom share by chance


class Seen:
    """What some runs were trained on."""

    def __init__(self, examples: Iterable[Example]) -> None:
        self._questions: set[object] = set()
        passages: list[str] = []
        for example in examples:
            self._questions.update(_questions(example))
            asked = (Example("", (turn,)) for turn in example.turns if turn.role == "user")
            self._questions.update(map(identity, asked))  # a question of a longer chat may come again alone
            learnt = [turn.content for turn in example.turns if turn.role == "assistant"] or [example.text]
            passages += map(_letters, learnt)
        self._passages, self._text = {*passages}, "".join(passages)

    def __contains__(self, example: Example) -> bool:
        if not example.text:
            return not self._questions.isdisjoint(_questions(example))
        text = _letters(example.text)
        starts = range(0, len(text) - _STRETCH + 1, _STRETCH // 4)
        return text in self._passages or any(text[at : at + _STRETCH] in self._text for at in starts)


def identity(example: Example) -> object:
    """The same for two examples that ask the same, whatever their replies."""
    return _letters(example.text), tuple(_letters(turn.content) for turn in example.turns if turn.role == "user")


def _questions(example: Example) -> Iterator[object]:
    """All that it asks, and each exchange: one chat may be the start of another, or have a part in common with it."""
    yield identity(example)
    for asked, reply in zip(example.turns, example.turns[1:], strict=False):
        if reply.role == "assistant":
            yield _letters(asked.content), _letters(reply.content)


def _letters(text: str) -> str:
    """Signs stay, as 2+2 is not 2*2, but for those that end it."""
    return re.sub(r"\s+", "", text).casefold().rstrip(".?!。") or text
