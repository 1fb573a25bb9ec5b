"""Slows down the guessing of one account's password."""

import hashlib
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

_FREE_GUESSES = 5
_LONGEST_WAIT = 60
_FORGOTTEN_AFTER = 15 * 60
_MOST_ADDRESSES = 256


@dataclass
class _Failures:
    count: int = 0
    last: float = 0.0
    guesses: deque[bytes] = field(default_factory=lambda: deque(maxlen=32))


class Throttle:
    """After a few wrong guesses, each further one doubles the wait before the next is looked at.

    Strangers share one count, so more addresses buy no more guesses. An address that has given the right password has
    a count of its own, so strangers cannot lock it out.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._strangers = _Failures()
        self._known: dict[str, _Failures] = {}  # by address, the least recently used first

    def seconds_to_wait(self, address: str) -> float:
        failures = self._failures(address)
        if failures.count < _FREE_GUESSES:
            return 0.0
        wait = min(2.0 ** min(failures.count - _FREE_GUESSES, 16), _LONGEST_WAIT)
        return max(0.0, failures.last + wait - self._clock())

    def failed(self, address: str, guess: str) -> None:
        """A guess that is repeated teaches nothing, so a client with an outdated key counts once."""
        failures, digest = self._failures(address), hashlib.sha256(guess.encode()).digest()
        if digest in failures.guesses:
            return
        is_recent = self._clock() - failures.last < _FORGOTTEN_AFTER
        failures.count = failures.count + 1 if is_recent else 1
        failures.last = self._clock()
        failures.guesses.append(digest)

    def succeeded(self, address: str) -> None:
        """The count stays: behind a proxy, the owner's requests would otherwise clear it for whoever is guessing."""
        self._known[address] = self._known.pop(address, _Failures())
        if len(self._known) > _MOST_ADDRESSES:
            del self._known[next(iter(self._known))]

    def _failures(self, address: str) -> _Failures:
        return self._known.get(address, self._strangers)
