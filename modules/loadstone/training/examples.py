"""What a soft prompt learns from: conversations and passages of text."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from loadstone.errors import LoadstoneError
from loadstone.message import Message
from loadstone.units import format_number

_MOST_HELD_OUT = 16  # by default. They are all read at every check


@dataclass(frozen=True)
class Example:
    """A conversation, whose replies are learnt, or else a passage of text, which is learnt whole."""

    where: str  # such as "line 3"
    turns: tuple[Message, ...] = ()
    text: str = ""
    unfinished: bool = False  # its last reply was cut short, so it does not show where a reply ends
    unlearnt: tuple[int, ...] = ()  # the indexes of replies that are only read, such as one that is then corrected

    @property
    def content(self) -> object:
        return self.turns, self.text

    def stored(self) -> dict[str, Any]:
        return {**vars(self), "turns": [{"role": turn.role, "content": turn.content} for turn in self.turns]}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        turns = tuple(Message(**turn) for turn in stored["turns"])
        return cls(stored["where"], turns, stored["text"], stored["unfinished"], tuple(stored.get("unlearnt", ())))


@dataclass(frozen=True)
class Dataset:
    name: str
    kind: str  # how it was read, such as "Alpaca records"
    examples: tuple[Example, ...]
    notes: tuple[str, ...] = ()

    @property
    def summary(self) -> str:
        count = format_number(len(self.examples), "passage" if self.examples[0].text else "example")
        return f"{self.name}: {count}, read as {self.kind}."


def split(examples: Sequence[Example], held_out: int | None, seed: int) -> tuple[list[Example], list[Example]]:
    """Those to train on, and those held out. No copy of a held-out example is trained on."""
    distinct = list({example.content: example for example in examples}.values())
    if len(distinct) < 2:
        raise LoadstoneError(
            "There is only one example, or passage of text, and one is held out to judge the training by. "
            "Give at least two different ones; a few dozen work well."
        )
    count = held_out or min(max(1, len(distinct) // 6), _MOST_HELD_OUT)
    if count >= len(distinct):
        raise LoadstoneError(f"Holding out {count} of {len(distinct)} different examples leaves none. Lower held_out.")
    held = random.Random(seed).sample(distinct, count)
    contents = {example.content for example in held}
    return [example for example in examples if example.content not in contents], held


def as_chats(examples: Sequence[Example], seed: int) -> list[Example]:
    """With a quarter of them asked after another, as they will be in a chat."""
    shuffled = random.Random(seed).sample(examples, len(examples))
    whole = [example for example in shuffled if not example.unfinished]
    firsts = whole[: len(shuffled) // 4]
    rest = [*whole[len(firsts) :], *(example for example in shuffled if example.unfinished)]
    random.Random(seed).shuffle(rest)
    chats = [replace(last, turns=first.turns + last.turns) for first, last in zip(firsts, rest, strict=False)]
    return chats + rest[len(chats) :]
