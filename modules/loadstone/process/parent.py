"""Child processes as their parent sees them: messages, progress, and last words."""

import logging
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import IO, Any, TypeVar, cast

import psutil

from loadstone.errors import LoadstoneError, OutOfMemoryError, WorkerError
from loadstone.process.channel import Channel
from loadstone.process.child import Parent, Progress
from loadstone.process.fork import Fork
from loadstone.process.launching import child_environment, launch
from loadstone.process.oom import kills_for_memory
from loadstone.tasks import Report, Task

log = logging.getLogger(__name__)

T = TypeVar("T")

# Tracebacks' frames, which are indented, and torch's warnings. Neither says what happened.
_NOISE = re.compile(r" |Traceback|Stack \(|Extension modules|W\d{4} \d\d:")


class Child:
    """Runs `function(parent)` in a new interpreter, or in a `process` of the warm worker's."""

    def __init__(
        self,
        function: Callable[[Parent], None],
        role: str,
        *,
        online: bool = False,
        own_session: bool = False,
        environment: Mapping[str, str] | None = None,
        process: Fork | None = None,
    ) -> None:
        self.role, self._kills_before = role, kills_for_memory()
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        variables = child_environment(environment or {}, online=online)
        self._process = process or launch("child", role, variables, own_session=own_session, **pipes)
        self._stdin, self._stdout, self._stderr = cast(
            tuple[IO[bytes], ...], (self._process.stdin, self._process.stdout, self._process.stderr)
        )
        self._channel = Channel(self._stdout, self._stdin)
        self._last_lines: deque[str] = deque(maxlen=60)
        self._inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._deliver: Callable[[Any], None] = self._inbox.put
        self._routing = threading.Lock()  # keeps messages in order while `route_to` takes over
        self._drainer = threading.Thread(target=self._drain, daemon=True)
        self._drainer.start()
        threading.Thread(target=self._listen, daemon=True).start()
        self.send(function)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def send(self, message: object) -> None:
        with suppress(OSError, ValueError):  # a dead child is reported by its last message
            self._channel.send(message)

    def wait(self, task: Task | None = None, timeout: float | None = None) -> Any:
        """The next message that is not progress. Raises the child's error, a cancel, or TimeoutError."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while deadline is None or time.monotonic() < deadline:
            if task:
                task.raise_if_cancelled()
            try:
                message = self._inbox.get(timeout=0.05)
            except queue.Empty:
                continue
            if isinstance(message, LoadstoneError):
                raise message
            if not isinstance(message, Progress):
                return message
            if task:
                task.report(message.detail, message.fraction)
        raise TimeoutError

    def route_to(self, deliver: Callable[[Any], None]) -> None:
        """From now on, call `deliver` with each message. The last one is an error."""
        with self._routing:
            while not self._inbox.empty():
                deliver(self._inbox.get())
            self._deliver = deliver

    def close(self) -> None:
        """Returns when the process has ended, so its memory is back."""
        if self.is_running:
            with suppress(OSError, psutil.Error):
                if sys.platform == "win32":
                    for process in psutil.Process(self._process.pid).children(recursive=True):
                        process.kill()
                else:
                    os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
        self._process.wait()

    def _listen(self) -> None:
        with self._stdout, suppress(EOFError, OSError):
            while True:
                message = self._channel.receive()
                with self._routing:
                    self._deliver(message)
        status = self._process.wait()
        with suppress(OSError):
            self._stdin.close()
        self._drainer.join(timeout=1)
        with self._routing:
            self._deliver(self._obituary(status))

    def _drain(self) -> None:
        with self._stderr:
            for raw in self._stderr:
                line = re.sub(r"^\[rank\d+\]: ?", "", raw.decode(errors="replace").rstrip())
                log.debug("%s: %s", self.role, line)
                if line and not _NOISE.match(line):
                    self._last_lines.append(line[:600])

    def _obituary(self, status: int) -> LoadstoneError:
        if status == -9:
            if self._kills_before is not None and kills_for_memory() == self._kills_before:
                return WorkerError(f"The {self.role} process was killed by another program.")
            why = "most likely because the system ran out of memory"
            return OutOfMemoryError(f"The {self.role} process was killed, {why}.")
        how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"failed (status {status})"
        words = "\n".join(list(self._last_lines)[-4:])
        message = f"The {self.role} process {how}." + (f" It said: {words}" if words else "")
        # llama.cpp aborts when a GPU's memory runs out in the middle of a step.
        aborted = any("error: out of memory" in line for line in self._last_lines)
        return OutOfMemoryError(message, on_gpu=True) if aborted else WorkerError(message)


def run_job(
    function: Callable[[Report], T], role: str, task: Task, *, online: bool = False, own_session: bool = False
) -> T:
    """Run `function` in a process of its own, with progress and cancel through `task`."""
    child = Child(partial(_send_result, function), role, online=online, own_session=own_session)
    try:
        return cast(T, child.wait(task))
    finally:
        child.close()


def _send_result(function: Callable[[Report], object], parent: Parent) -> None:
    parent.send(function(parent.report))
