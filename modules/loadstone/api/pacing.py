"""Slows a person who sends one huge request after another. Reading each takes a core from everyone's replies."""

import time
from collections.abc import Callable

from loadstone.units import MIB

_FREE_BYTES = MIB  # of each request, which is more than nearly any chat has
_BYTES_A_SECOND = 4 * MIB
_BURST_SECONDS = 4.0


class BodyPacer:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._paid_until: dict[str, float] = {}

    def delay(self, person: str, size: int) -> float:
        """The seconds for which a request of that size has to wait. The first one or two never do."""
        if size <= _FREE_BYTES:
            return 0.0
        now = self._clock()
        start = max(now, self._paid_until.get(person, now))
        self._paid_until[person] = start + (size - _FREE_BYTES) / _BYTES_A_SECOND
        return max(0.0, start - now - _BURST_SECONDS)
