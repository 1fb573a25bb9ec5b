"""Drafts by n-gram lookup: a text that has begun to repeat an earlier passage may go on as that passage did."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence

from loadstone.engine.speculative.earlier_texts import spelt

# Matches of at least these lengths, and how often each kind is assumed to go on before this reply has shown otherwise.
_LENGTHS = (2, 3, 4, 6, 10, 16)
_ASSUMED = (0.25, 0.4, 0.5, 0.65, 0.8, 0.92)
_ASSUMED_WEIGHT, _MEMORY = 3.0, 0.95
_INDEXED = (6, 2)  # lengths. A pair may be so common that the right place is not among its latest
_IN_EARLIER_TEXTS = (4, 10)  # likewise, but shorter matches in another chat say little
_PASSAGE = 512  # how much of such a text is followed, before it is looked up again
_CANDIDATES = 12
_NEAR, _RESUMED = 4, 6  # a match that is taken up again this near counts as this long
_HOPELESS = 0.02


class NgramProposer:
    """For one reply. Each token shows for free whether a draft would have been right, so it learns without trying."""

    def __init__(self, keys: list[int], earlier: Sequence[str] = ()) -> None:
        self._keys, self._earlier = keys, earlier  # `keys` is the sequence's own list, which grows
        self._after: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)  # some keys -> the places behind them
        for place in range(len(keys)):
            self._index(place)
        self._hits, self._tries = (defaultdict[tuple[bool, int], float](float) for _ in range(2))
        self._known = len(keys)
        self._text, self._source, self._length = keys, 0, 0  # the last `_length` keys are also before `_source` there
        self._lost = keys, 0, -_NEAR  # where a long match broke off: in its text, and in the reply
        self._search()

    def propose(self, most: int) -> tuple[list[int], list[float]]:
        """Tokens that may follow, and for each the chance that it and those before it are right."""
        while self._known < len(self._keys):
            self._advance()
        if not self._length:
            return [], []
        passage = self._text[self._source : self._source + most]
        if self._text is self._keys and 0 < len(passage) < most:  # a passage that runs into the present is a loop
            passage = (passage * most)[:most]
        chances, chance, next_right = list[float](), 1.0, 1.0
        for ahead, key in enumerate(passage):
            if not ahead or self._length + ahead in _LENGTHS:
                next_right = self._chance(self._length + ahead)
            if key < 0 or (chance := chance * next_right) < _HOPELESS:  # what it quotes may run into a picture
                break
            chances.append(chance)
        return passage[: len(chances)], chances

    def _kind(self, length: int) -> tuple[bool, int]:
        return self._text is not self._keys, bisect_right(_LENGTHS, length) - 1

    def _chance(self, length: int) -> float:
        kind = self._kind(length)
        return (self._hits[kind] + _ASSUMED[kind[1]] * _ASSUMED_WEIGHT) / (self._tries[kind] + _ASSUMED_WEIGHT)

    def _advance(self) -> None:
        keys, place = self._keys, self._known
        if self._source >= len(self._text):
            self._length = 0
        if self._length:
            hit, kind = self._text[self._source] == keys[place], self._kind(self._length)
            self._hits[kind] = self._hits[kind] * _MEMORY + hit
            self._tries[kind] = self._tries[kind] * _MEMORY + 1
            if not hit and self._length >= _RESUMED:
                self._lost = self._text, self._source, place
            self._source, self._length = self._source + 1, self._length + 1 if hit else 0
        text, source, lost_at = self._lost
        if not self._length and place - lost_at < _NEAR and keys[place] in (near := text[source : source + _NEAR]):
            # A few words were added, dropped or changed, and the passage goes on.
            self._text, self._source = text, source + near.index(keys[place]) + 1
            self._length = _RESUMED if self._source <= place or text is not keys else 0
        self._index(place)
        self._known += 1
        if self._length < _LENGTHS[-1]:
            self._search()

    def _index(self, place: int) -> None:
        for length in _INDEXED:
            if length <= place:
                self._after[tuple(self._keys[place - length : place])].append(place)

    def _search(self) -> None:
        keys, end = self._keys, self._known
        found = (self._after.get(tuple(keys[end - length : end])) for length in _INDEXED if length <= end)
        for place in reversed(next(filter(None, found), [])[-_CANDIDATES:]):
            length, longest = 2, min(place, _LENGTHS[-1])
            while length < longest and keys[place - length - 1] == keys[end - length - 1]:
                length += 1
            if length > self._length:
                self._text, self._source, self._length = keys, place, length
        for length in _IN_EARLIER_TEXTS if self._earlier else ():
            if self._length < length <= end and not self._look_up(spelt(keys[end - length : end]), length):
                break

    def _look_up(self, ending: str, length: int) -> bool:
        for text in self._earlier if len(ending) == length else ():
            if (at := text.rfind(ending, 0, -1)) >= 0:
                self._text = [*map(ord, text[at + length : at + length + _PASSAGE])]
                self._source, self._length = 0, length
                return True
        return False
