"""Long work as the user sees it: progress, cancel, and then one result or one error."""

import logging
import queue
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import Literal, TypeVar

from loadstone.errors import CancelledError, LoadstoneError
from loadstone.units import format_seconds

log = logging.getLogger(__name__)

_Item = TypeVar("_Item")
Report = Callable[[str, float | None], None]
CLEAN_UP_SECONDS = 10  # the longest that anyone waits for cancelled work to end
_FIRST_ETA_SECONDS = 2


class Task:
    """One thread does the work and writes the fields; any thread may read them or cancel."""

    def __init__(self, title: str, parent: "Task | None" = None) -> None:
        """A task that is one stage of a `parent` is cancelled with it, and leaves it to show progress and errors."""
        self.id, self.title, self.parent = uuid.uuid4().hex[:16], title, parent
        self.state: Literal["running", "done", "failed", "cancelled"] = "running"
        self.detail = ""
        self.fraction: float | None = None
        self.cancelled: threading.Event = parent.cancelled if parent else threading.Event()
        self.ended = threading.Event()

    @property
    def running(self) -> bool:
        return self.state == "running"

    def report(self, detail: str, fraction: float | None = None) -> None:
        self.detail, self.fraction = detail, fraction
        if self.parent:
            self.parent.report(detail, fraction)

    def cancel(self) -> None:
        self.cancelled.set()

    def stop(self) -> None:
        """Cancel it, and wait for it to clean up."""
        self.cancel()
        self.ended.wait(CLEAN_UP_SECONDS)

    def raise_if_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise CancelledError(f"{self.title} was cancelled.")

    def receive(self, source: "queue.SimpleQueue[_Item]") -> _Item:
        """Wait for the queue's next item, unless the task is cancelled first."""
        while True:
            self.raise_if_cancelled()
            with suppress(queue.Empty):
                return source.get(timeout=0.1)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record how the block ends. Errors pass on to the caller."""
        try:
            yield
        except CancelledError:
            self.detail, self.state = "", "cancelled"
            raise
        except LoadstoneError as error:
            if not self.parent:
                log.warning("%s failed. %s", self.title, error)
            self.detail, self.state = str(error), "failed"
            raise
        except Exception as error:
            if not self.parent:
                log.exception("%s failed.", self.title)
            self.detail, self.state = f"{type(error).__name__}: {error}", "failed"
            raise
        else:
            self.state = "done"
        finally:
            self.ended.set()

    def start(self, work: Callable[["Task"], object]) -> "Task":
        """Do `work` on a thread of its own, for the person who is acting now."""

        def run() -> None:
            with suppress(Exception), self.recording():  # recording() has logged and kept the error
                work(self)

        threading.Thread(target=copy_context().run, args=[run], name=self.title, daemon=True).start()
        return self


def with_time_left(report: Report, what: str) -> Report:
    """Wrap `report` to add an ETA, for one stage of a task whose steps cost about the same."""
    started = time.monotonic()

    def with_eta(_: str, fraction: float | None) -> None:
        taken = time.monotonic() - started
        if fraction and taken > _FIRST_ETA_SECONDS:
            report(f"{what}: about {format_seconds(max(1, taken * (1 - fraction) / fraction))} left", fraction)
        else:
            report(what, fraction)

    return with_eta
