"""A child of the fork server, as its parent sees it."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil


class Fork:
    """It has as much of Popen as `Child` uses."""

    def __init__(self, ask: Callable[[list[int]], object]) -> None:
        (their_input, own_input), *outputs = (os.pipe() for _ in range(4))
        self.stdin = os.fdopen(own_input, "wb")
        self.stdout, self.stderr, self._report = (os.fdopen(own, "rb") for own, _ in outputs)
        theirs = [their_input, *(their for _, their in outputs)]
        self._status: int | None = None
        self._lock = threading.Lock()
        try:
            try:
                ask(theirs)
            finally:
                for descriptor in theirs:
                    os.close(descriptor)
            self.pid = int(self._report.readline())
        except BaseException:
            for stream in (self.stdin, self.stdout, self.stderr, self._report):
                stream.close()
            raise

    def poll(self) -> int | None:
        return self._status

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> int:
        with self._lock:
            if self._status is None:
                with self._report:
                    line = self._report.readline()
                with suppress(psutil.NoSuchProcess):  # with no line, the server went first, and the status is lost
                    while not line and psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE:
                        time.sleep(0.02)
                self._status = int(line or -signal.SIGKILL)
            return self._status
