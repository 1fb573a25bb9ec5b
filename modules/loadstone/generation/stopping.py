"""Waits that Stop ends at once, whatever is being waited for."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from contextvars import copy_context
from typing import TypeVar

_Result = TypeVar("_Result")


class Stopped(Exception):
    pass


class Stop:
    """Any thread may set it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self.is_set = False

    def set(self) -> None:
        self.is_set = True
        self._notify()

    def clear(self) -> None:
        self.is_set = False

    def check(self) -> None:
        if self.is_set:
            raise Stopped

    def wait(self, work: Future[_Result]) -> bool:
        """Returns whether the work ended first."""
        work.add_done_callback(self._notify)
        with self._changed:
            self._changed.wait_for(lambda: self.is_set or work.done())
        return work.done()

    def result(self, work: Future[_Result]) -> _Result:
        """On a stop, it cancels the work and raises `Stopped`."""
        if not self.wait(work):
            work.cancel()
        if work.cancelled() or not work.done():
            raise Stopped
        return work.result()

    def _notify(self, *_: object) -> None:
        with self._changed:
            self._changed.notify_all()


def on_a_thread(work: Callable[[], _Result]) -> Future[_Result]:
    """For the person who is acting now. Such work cannot be stopped, but it need not be waited for."""
    outcome = Future[_Result]()

    def run() -> None:
        with suppress(InvalidStateError):  # it has been cancelled
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

    threading.Thread(target=copy_context().run, args=[run], daemon=True).start()
    return outcome
