"""How much a drafter that costs something should draft for one reply. It rests while that does not pay."""

from collections.abc import Sequence

from loadstone.engine.prefix_cache import shared_length
from loadstone.engine.speculative.check_costs import CheckCosts

_ASSUMED_CHANCE, _ASSUMED_WEIGHT, _MEMORY = 0.8, 4.0, 0.97
_WORTHWHILE = 1.05
_TRIAL, _FIRST_REST, _LONGEST_REST = 3, 32, 1024  # tokens
_LONGEST_DRAFT = 15


class Pacing:
    def __init__(self, keys: list[int]) -> None:
        self._keys = keys  # the sequence's own list, which grows
        self._hits = self._tries = 0.0
        self._last: tuple[int, Sequence[int]] = 0, []  # where the last draft began, and the draft
        self._rest, self._resting_until = _FIRST_REST, 0

    def count(self, most: int, costs: CheckCosts, seconds: float, replies: int = 1) -> int:
        """`seconds` is what it takes to draft one token for each of the `replies`."""
        self._score()
        if len(self._keys) < self._resting_until or not (plain := costs.plain_seconds) or most < _TRIAL:
            return 0
        chance = (self._hits + _ASSUMED_CHANCE * _ASSUMED_WEIGHT) / (self._tries + _ASSUMED_WEIGHT)
        chances = [chance ** (ahead + 1) for ahead in range(min(most, _LONGEST_DRAFT)) for _ in range(replies)]
        count, gain = costs.best(chances, drafting=seconds / plain / replies)
        if gain >= _WORTHWHILE:
            self._rest = _FIRST_REST
            return max(1, count // replies)
        if self._resting_until:
            return _TRIAL
        self._resting_until, self._rest = len(self._keys) + self._rest, min(2 * self._rest, _LONGEST_REST)
        return 0

    def drafted(self, draft: Sequence[int]) -> None:
        self._last, self._resting_until = (len(self._keys), draft), 0

    def _score(self) -> None:
        (start, draft), self._last = self._last, (0, [])
        right = shared_length(draft, self._keys[start : start + len(draft)])
        for hit in ([True] * right + [False])[: len(draft)]:
            self._hits, self._tries = self._hits * _MEMORY + hit, self._tries * _MEMORY + 1
