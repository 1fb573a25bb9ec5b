"""Sends a worker's events in bundles. Each wake-up of the web process takes a core from the model's threads."""

import time
from collections.abc import Callable

from loadstone.engine.events import Delta, Event, Waiting

_BUNDLE_SECONDS = 0.06


class Outbox:
    """A reply's first text and its end never wait."""

    def __init__(
        self, send: Callable[[list[tuple[int, Event]]], None], clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._send, self._clock = send, clock
        self._events: list[tuple[int, Event]] = []
        self._started: set[int] = set()
        self._urgent = False
        self._sent = self._stepped = clock()

    def add(self, number: int, event: Event) -> None:
        self._events.append((number, event))
        if isinstance(event, Delta):
            self._urgent |= number not in self._started
            self._started.add(number)
        elif not isinstance(event, Waiting):
            self._urgent = True
            self._started.discard(number)

    def after_step(self) -> None:
        """Sends now, if another step as long as the last one would make the bundle late."""
        now = self._clock()
        step, self._stepped = now - self._stepped, now
        if self._events and (self._urgent or now + step - self._sent > _BUNDLE_SECONDS):
            events, self._events, self._urgent, self._sent = self._events, [], False, now
            self._send(events)
