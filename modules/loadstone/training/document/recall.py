"""How much of a document a model can give back, on questions that were not trained on."""

import re
from dataclasses import dataclass
from typing import Any, Self

from loadstone.units import format_number

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|\d+(?:[.,]\d+)*|[^\W\d\u3040-\u30ff\u4e00-\u9fff]+")


def words(text: str) -> list[str]:
    return WORD.findall(text)


def stem(word: str) -> str:
    """Enough to match "Mondays" with "monday"."""
    return word.casefold().removesuffix("s") or word


def stems(text: str) -> set[str]:
    return {*map(stem, words(text))}


@dataclass(frozen=True)
class Question:
    text: str
    statement: str  # that answers it
    keys: list[str]  # words of the statement, of which a right reply has at least one

    def is_answered_by(self, reply: str) -> bool:
        return not stems(reply).isdisjoint(map(stem, self.keys))


@dataclass(frozen=True)
class ContextResult:
    """The questions, asked with one thing in the context."""

    label: str
    tokens: int  # that it takes
    seconds: float  # to the first question's first token
    replies: list[str]
    right: list[bool]
    problem: str = ""  # why it could not be tried


@dataclass(frozen=True)
class Recall:
    questions: list[Question]
    contexts: list[ContextResult]  # what was trained, the whole text, as many tokens of the text, and nothing

    @property
    def outcome(self) -> str:
        own, whole, *_, nothing = self.contexts
        text = "" if whole.problem else f"{sum(whole.right)} with the whole text and "
        return (
            f"It answers {sum(own.right)} of {format_number(len(self.questions), 'held-out question')}, "
            f"against {text}{sum(nothing.right)} with nothing."
        )

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        return cls(
            [Question(**one) for one in stored["questions"]], [ContextResult(**one) for one in stored["contexts"]]
        )
