"""Cuts a text into passages, and finds those that are nearest to a question."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from loadstone.engine.runtime import FloatArray

SHORTEST, LONGEST = 100, 700  # characters
_PARAGRAPH = re.compile(r"\n[^\S\n]*\n")
_WEAKER_BREAKS = (re.compile(r"[.?!]\s|[。？！\n]"), re.compile(r"\s"))  # noqa: RUF001 (those of Chinese and Japanese)


class Embedded(NamedTuple):
    passages: list[str]
    vectors: FloatArray  # of unit length, one for each


@dataclass(frozen=True)
class Passage:
    file: str
    text: str
    similarity: float


def split_passages(text: str, longest: int = LONGEST) -> list[str]:
    """A paragraph each, where that fits: one subject to a vector. Together they are the whole text."""
    passages, start, shortest = [], 0, min(SHORTEST, longest // 2)
    while start < len(text):
        end = start + longest
        if paragraph := _PARAGRAPH.search(text, start + shortest, end):
            end = paragraph.end()
        elif end < len(text):
            breaks = (
                found.end() for kind in _WEAKER_BREAKS for found in [*kind.finditer(text, start + shortest, end)][-1:]
            )
            end = next(breaks, end)
        passages.append(text[start:end].strip())
        start = end
    return [passage for passage in passages if passage]


def nearest(
    query: FloatArray, documents: Iterable[tuple[str, Embedded]], *, most: int, least_similarity: float
) -> list[Passage]:
    """The best first. Each document comes with its file's name."""
    found = []
    for name, (texts, vectors) in documents:
        similarities = vectors @ query if texts else np.empty(0)
        best = np.argsort(-similarities, kind="stable")[:most]
        found += [
            Passage(name, texts[at], float(similarities[at])) for at in best if similarities[at] >= least_similarity
        ]
    return sorted(found, key=lambda passage: -passage.similarity)[:most]
