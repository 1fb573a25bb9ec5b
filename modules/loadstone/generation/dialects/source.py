"""Text that arrives in pieces, read as if it were all there.

A reader is a generator. It yields when it needs more text, and decides nothing that more text could change. So what
it finds does not depend on where the stream was cut.
"""

import re
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from loadstone.generation.dialects.dialect import ID, KEY, NAME, NUMBER, SLOTS, TAG, WORDS

T = TypeVar("T")
Reading = Generator[None, None, T]

SPACE = r"\s{0,64}"  # bounded, so that a long run of it takes no longer than other text
_ATOM = re.compile(rf"{TAG.pattern}|\w+|\S")
_SLOTS = {ID: r'[^\s<>\["]{1,128}', NUMBER: r"\d{1,9}", KEY: r'[^<>"\n]{1,256}', WORDS: r"[^<\n]{0,128}"}


class Mark:
    """A pattern whose beginnings are known too. Each of its `units` matches one character, or a run of them."""

    def __init__(self, kind: str, units: Sequence[str], needed: int | None = None) -> None:
        """Where the text ends, the first `needed` units are enough."""
        self.kind = kind
        or_end = [rf"(?:{unit}|\Z)" for unit in units]
        needed = len(units) if needed is None else needed
        self.whole = re.compile("".join([*units[:needed], *or_end[needed:]]))
        self.begun = "".join(or_end)


def exact(text: str) -> list[str]:
    return [*map(re.escape, text)]


def loose(text: str, name_letters: str = "") -> list[str]:
    """The units of a mark's text. Models are careless with white space, so inside it any is allowed."""
    units: list[str] = []
    for atom in _ATOM.findall(text):
        if atom == NAME:
            units += [SPACE, rf"([\w.\-{re.escape(name_letters)}]{{1,256}})"]
        else:
            units += [SPACE, *([_SLOTS[atom]] if atom in SLOTS else exact(atom))]
    return units[1:]


def spaced(kind: str, text: str, name_letters: str = "", *, may_be_cut: bool = False) -> Mark:
    """A mark that takes the white space before it. One that `may_be_cut` may have a token in it that ends a reply."""
    needed = 1 + len(loose(first[0])) if may_be_cut and (first := _ATOM.search(text)) else None
    return Mark(kind, [SPACE, *loose(text, name_letters)], needed)


class Marks:
    """Of those that match at one place, the longest counts, and then the first."""

    def __init__(self, marks: Iterable[Mark]) -> None:
        self.all = list(marks)

    @cached_property
    def possible(self) -> re.Pattern[str]:
        """Matches a whole mark, or the start of one at the end of the text."""
        return re.compile("|".join([*(mark.begun for mark in self.all), r"\Z"]))


@dataclass(frozen=True)
class Found:
    kind: str
    text: str
    name: str = ""  # what its first group matched


class Source:
    def __init__(self) -> None:
        self.has_ended = False
        self.record: list[str] | None = None  # while it is a list, all that is taken goes into it
        self._text, self._at, self._dropped = "", 0, 0

    @classmethod
    def of(cls, text: str) -> "Source":
        source = cls()
        source.add(text)
        source.has_ended = True
        return source

    @property
    def position(self) -> int:
        return self._dropped + self._at

    @property
    def is_spent(self) -> bool:
        return self.has_ended and self._at == len(self._text)

    def add(self, text: str) -> None:
        self._text, self._at, self._dropped = self._text[self._at :] + text, 0, self.position

    def put_back(self, count: int) -> None:
        """The end of the mark that has just been taken."""
        self._at -= count
        if self.record and count:
            self.record[-1] = self.record[-1][:-count]

    def match(self, marks: Marks) -> Reading[Found | None]:
        """Takes a mark, if one comes next."""
        while self._is_undecided(marks):
            yield
        return self._take_mark(marks)

    def until(self, marks: Marks, give: Callable[[str], object]) -> Reading[Found | None]:
        """Gives all the text before the next mark, and takes that. None if the text ends first."""
        while True:
            possible = marks.possible.search(self._text, self._at)
            assert possible is not None  # the end of the text may be the start of anything
            if possible.start() > self._at:
                give(self._take(possible.start()))
            if self._is_undecided(marks):
                yield
            elif self.is_spent:
                return None
            elif found := self._take_mark(marks):
                return found
            else:
                give(self._take(self._at + 1))

    def _is_undecided(self, marks: Marks) -> bool:
        return not self.has_ended and bool(marks.possible.fullmatch(self._text, self._at))

    def _take_mark(self, marks: Marks) -> Found | None:
        matches = [(match, mark) for mark in marks.all if (match := mark.whole.match(self._text, self._at))]
        if not matches:
            return None
        match, mark = max(matches, key=lambda pair: pair[0].end())
        return Found(mark.kind, self._take(match.end()), match[1] if match.re.groups else "")

    def _take(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        if self.record is not None:
            self.record.append(text)
        return text
