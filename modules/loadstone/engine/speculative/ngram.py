"""Drafts by n-gram lookup: a text that has begun to repeat an earlier passage may go on as that passage did."""

from bisect import bisect_right
from collections import defaultdict

from loadstone.engine.step_costs import StepCosts

# Matches of at least these lengths, and how often each kind is assumed to go on before this reply has shown otherwise.
_LENGTHS = (2, 3, 4, 6, 10, 16)
_ASSUMED = (0.25, 0.4, 0.5, 0.65, 0.8, 0.92)
_ASSUMED_WEIGHT, _MEMORY = 3.0, 0.95
_INDEXED = (6, 2)  # lengths. A pair may be so common that the right place is not among its latest
_CANDIDATES = 12
_NEAR, _RESUMED = 4, 6  # a match that is taken up again this near counts as this long
_WORTHWHILE = 1.15


class NgramProposer:
    """For one reply. Each token shows for free whether a draft would have been right, so it learns without trying."""

    def __init__(self, keys: list[int]) -> None:
        self._keys = keys  # the sequence's own list, which grows
        self._after: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)  # some keys -> the places behind them
        for place in range(len(keys)):
            self._index(place)
        self._hits, self._tries = [0.0] * len(_LENGTHS), [0.0] * len(_LENGTHS)
        self._known = len(keys)
        self._source = self._length = 0  # the last `_length` keys are also those before `_source`
        self._lost = 0, -_NEAR  # where a long match broke off: in its source, and in the reply
        self._search()

    def propose(self, most: int, costs: StepCosts) -> list[int]:
        while self._known < len(self._keys):
            self._advance()
        if not self._length:
            return []
        count, gain = costs.best_draft(lambda ahead: self._chance(self._length + ahead), most)
        passage = self._keys[self._source : self._source + count]
        # A passage that runs into the present is a loop.
        return (passage * count)[:count] if gain >= _WORTHWHILE else []

    def _chance(self, length: int) -> float:
        kind = bisect_right(_LENGTHS, length) - 1
        return (self._hits[kind] + _ASSUMED[kind] * _ASSUMED_WEIGHT) / (self._tries[kind] + _ASSUMED_WEIGHT)

    def _advance(self) -> None:
        keys, place = self._keys, self._known
        if self._length:
            hit, kind = keys[self._source] == keys[place], bisect_right(_LENGTHS, self._length) - 1
            self._hits[kind] = self._hits[kind] * _MEMORY + hit
            self._tries[kind] = self._tries[kind] * _MEMORY + 1
            if not hit and self._length >= _RESUMED:
                self._lost = self._source, place
            self._source, self._length = self._source + 1, self._length + 1 if hit else 0
        source, lost_at = self._lost
        if not self._length and place - lost_at < _NEAR and keys[place] in (near := keys[source : source + _NEAR]):
            # A few words were added, dropped or changed, and the passage goes on.
            resumed = source + near.index(keys[place]) + 1
            self._source, self._length = resumed, _RESUMED if resumed <= place else 0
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
                self._source, self._length = place, length
