"""Joins two edits of one text. Unlike a version control system's merge, it has no conflicts: both sides are kept."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher

from loadstone.chat.store.schema import UNSPACED

_WORD = re.compile(r"\S+|\s")


def merge_texts(base: str, first: str, second: str) -> str:
    """What either has added to `base` is there, and what either has deleted is gone. The first's additions lead."""
    if base in (first, second) or first == second:
        return second if first == base else first
    words = _words(base)
    first_added, first_deleted = _edits(words, _words(first))
    second_added, second_deleted = _edits(words, _words(second))
    merged = []
    for at, word in enumerate([*words, ""]):
        merged.append(_both(first_added.get(at, ""), second_added.get(at, "")))
        if at not in first_deleted and at not in second_deleted:
            merged.append(word)
    return "".join(merged)


def _words(text: str) -> list[str]:
    return [word for part in UNSPACED.split(text) for word in _WORD.findall(part)]


def _edits(old: Sequence[str], new: Sequence[str]) -> tuple[dict[int, str], set[int]]:
    """The text that was added before each old word, and the old words that were deleted, by their indexes."""
    # Most of a long text is untouched, and difflib's time grows with the square of what it is given.
    start = _common_length(old, new)
    end = _common_length(old[start:][::-1], new[start:][::-1])
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    added, deleted = {}, set[int]()
    for kind, old_from, old_to, new_from, new_to in SequenceMatcher(None, old, new).get_opcodes():
        if kind != "equal":
            added[start + old_from] = "".join(new[new_from:new_to])
            deleted.update(range(start + old_from, start + old_to))
    return added, deleted


def _common_length(one: Sequence[str], other: Sequence[str]) -> int:
    differing = (at for at, (word, twin) in enumerate(zip(one, other, strict=False)) if word != twin)
    return next(differing, min(len(one), len(other)))


def _both(first: str, second: str) -> str:
    """Of two additions at one place. One starts with the other when a save is sent again, with more typed since."""
    if first.startswith(second) or second.startswith(first):
        return max(first, second, key=len)
    is_spaced = first[-1].isspace() or second[0].isspace()
    return first + second if is_spaced else f"{first}\n{second}"
