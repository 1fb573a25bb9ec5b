"""Reads a document, and cuts it into the statements that are learnt."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from loadstone.chat.documents import read_document
from loadstone.errors import BadFileError, TooLargeError
from loadstone.settings import Limits
from loadstone.units import format_number

MOST_CHARACTERS = 300_000
_SHORTEST, _LONGEST_HEADING, _LONGEST_JOINED, _LONGEST = 18, 50, 160, 280  # characters
_PARAGRAPH = re.compile(r"\n\s*\n")
_ITEM = re.compile(r"[-*+•|#]|\d+[.)]\s|[^\W\d][\w ]{0,24}:\s")  # opens a list item, a row, a heading or "Label: value"
_SENTENCE_END = re.compile(r"""(?<=[.!?])\s+|(?<=[.!?]["')”])\s+|(?<=[。！？])""")  # noqa: RUF001
_ABBREVIATION = re.compile(r"\b([^\W\d]|Dr|Mrs?|Ms|Prof|St|No|Fig|vs|approx)\.$")
_CLOSED = re.compile(r"""[.!?:;。！？]["')”]?$""")  # noqa: RUF001
_REFERS_BACK = re.compile(r"(It|Its|They|Their|He|His|She|Her|This|These|That|Those|Both)\b")
CLAUSE_END = re.compile(r"(?<=[,;:.!?])\s+|(?<=[，；。])")  # noqa: RUF001


@dataclass(frozen=True)
class Statement:
    text: str
    heading: str = ""  # the few words that stand alone before it


@dataclass(frozen=True)
class Document:
    name: str
    text: str
    statements: tuple[Statement, ...]  # together they are the whole text, but for white space and repeats
    notes: tuple[str, ...] = ()

    @property
    def summary(self) -> str:
        return f"{self.name}: {format_number(len(self.statements), 'statement')}, {len(self.text):,} characters."


def read_text_document(name: str, data: bytes, limits: Limits) -> Document:
    text, remark = read_document(name, data, limits)
    if len(text) > MOST_CHARACTERS:
        raise TooLargeError(
            f"{name} has {len(text):,} characters, and at most {MOST_CHARACTERS:,} can be learnt. Train on a part of "
            "it, or add it to a project, which looks passages up."
        )
    if len(statements := tuple(dict.fromkeys(split_statements(text)))) < 2:
        raise BadFileError(f"{name} has only one sentence. Use it as a system prompt, or give a longer document.")
    return Document(name, text.strip(), statements, (remark,) if remark else ())


def split_statements(text: str) -> list[Statement]:
    """Sentences that make sense alone: "It is…" stays with what it speaks of."""
    statements: list[Statement] = []
    heading = ""
    for line in _unwrapped(text):
        if len(line) <= _LONGEST_HEADING and not (heading or _CLOSED.search(line) or re.search(r"[\d:|]", line)):
            heading = line
            continue
        for number, sentence in enumerate(_sentences(line)):
            last = statements[-1] if number and not heading and _REFERS_BACK.match(sentence) else None
            if last and len(last.text) + len(sentence) < _LONGEST_JOINED:
                statements[-1] = replace(last, text=f"{last.text} {sentence}")
            elif len(sentence) < _SHORTEST and not heading and not re.search(r"\d", sentence):
                heading = sentence
            else:
                statements.append(Statement(sentence, heading))
                heading = ""
    return [*statements, Statement(heading)] if heading else statements


def _unwrapped(text: str) -> Iterator[str]:
    """Its lines, without the breaks that only kept them to the width of a page."""
    for paragraph in _PARAGRAPH.split(text):
        lines = [" ".join(line.split()) for line in paragraph.split("\n") if line.strip()]
        width, joined = max([*map(len, lines), _LONGEST_HEADING]), list[str]()
        for line in lines:
            is_wrapped = joined and (len(joined[-1]) > 0.7 * width or line[0].islower()) and not _ITEM.match(line)
            if joined and not is_wrapped:
                yield " ".join(joined)
                joined = []
            joined.append(line)
        if joined:
            yield " ".join(joined)


def _sentences(line: str) -> Iterator[str]:
    start = 0
    for end in [*(found.end() for found in _SENTENCE_END.finditer(line)), len(line)]:
        goes_on = line[end : end + 1].islower() or _ABBREVIATION.search(line[max(start, end - 12) : end].rstrip())
        if end > start and (end == len(line) or not goes_on):
            yield from _within_limit(line[start:end].strip())
            start = end


def _within_limit(sentence: str) -> Iterator[str]:
    start = 0
    while len(sentence) - start > _LONGEST:
        window = start + _LONGEST // 3, start + _LONGEST
        breaks = (
            found.end() for kind in (CLAUSE_END, re.compile(" ")) for found in [*kind.finditer(sentence, *window)][-1:]
        )
        end = next(breaks, window[1])
        yield sentence[start:end].strip()
        start = end
    yield sentence[start:].strip()
