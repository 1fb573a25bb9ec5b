"""Tokenizes a long text a piece at a time. Given a whole one, a tokenizer takes some 200 times its size in memory."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice

Encode = Callable[[str], Sequence[int]]

_OVERLAP = 256  # characters, which is more than any token has
_WORD_END = re.compile(r"(?<=\S)\s")
_TRIES = 16


def encode_in_pieces(encode: Encode, text: str, piece_length: int) -> Iterator[Sequence[int]]:
    """Together they are the tokens of the whole text. Each piece is read behind the end of the one before."""
    start = 0
    while True:
        end = len(text) if len(text) - start <= piece_length else _cut_near(encode, text, start + piece_length)
        before = text[max(0, start - _OVERLAP) : start]
        yield encode(before + text[start:end])[len(encode(before)) if start else 0 :]
        if (start := end) >= len(text):
            return


def _cut_near(encode: Encode, text: str, place: int) -> int:
    """A place that no token lies across: what comes before it is read the same with and without what follows."""
    word_ends = (match.start() for match in _WORD_END.finditer(text, place, place + 16 * _OVERLAP))
    for cut in chain(islice(word_ends, _TRIES), range(place, place + _OVERLAP)):
        start = max(0, cut - _OVERLAP)
        before = encode(text[start:cut])
        if encode(text[start : cut + _OVERLAP])[: len(before)] == before:
            return cut
    return place
