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
from pathlib import Path
from typing import IO, Any, TypeVar, cast

import psutil

import loadstone
from loadstone.engine.channel import Channel
from loadstone.engine.child import Parent, Progress
from loadstone.engine.exhaustion import kills_for_memory
from loadstone.errors import LoadstoneError, OutOfMemoryError, WorkerError
from loadstone.tasks import Report, Task

log = logging.getLogger(__name__)

T = TypeVar("T")

# The package's folder goes first only if it is not on the path already, so site-packages never hides the
# standard library.
_START = """import sys
if sys.argv[1] not in sys.path: sys.path.insert(0, sys.argv[1])
from loadstone.engine.child import main
main()"""
# Tracebacks' frames, which are indented, and torch's warnings. Neither says what happened.
_NOISE = re.compile(r" |Traceback|Stack \(|Extension modules|W\d{4} \d\d:")
_ENVIRONMENT = {
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # as nvidia-smi, and so every plan, numbers the cards
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OPENBLAS_NUM_THREADS": "1",  # NumPy's idle threads would spin against the runtime's
    "PYTHONUNBUFFERED": "1",
    "PYTHONIOENCODING": "utf-8",
    "TOKENIZERS_PARALLELISM": "false",
}


class Child:
    """Runs `function(parent)` in a new interpreter. Never a fork: CUDA and OpenMP do not survive one."""

    def __init__(
        self,
        function: Callable[[Parent], None],
        role: str,
        *,
        online: bool = False,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._role, self._kills_before = role, kills_for_memory()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, str(Path(loadstone.__file__).parents[1]), role],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**(environment or {}), **os.environ, **_ENVIRONMENT, **({} if online else {"HF_HUB_OFFLINE": "1"})},
            # A group of its own: Ctrl+C reaches the server alone, and one signal ends all that the child started.
            process_group=None if sys.platform == "win32" else 0,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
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
        if self._process.poll() is None:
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
                log.debug("%s: %s", self._role, line)
                if line and not _NOISE.match(line):
                    self._last_lines.append(line[:600])

    def _obituary(self, status: int) -> LoadstoneError:
        if status == -9:
            if self._kills_before is not None and kills_for_memory() == self._kills_before:
                return WorkerError(f"The {self._role} process was killed by another program.")
            why = "most likely because the system ran out of memory"
            return OutOfMemoryError(f"The {self._role} process was killed, {why}.")
        how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"failed (status {status})"
        words = "\n".join(list(self._last_lines)[-4:])
        message = f"The {self._role} process {how}." + (f" It said: {words}" if words else "")
        # llama.cpp aborts when a GPU's memory runs out in the middle of a step.
        aborted = any("error: out of memory" in line for line in self._last_lines)
        return OutOfMemoryError(message, on_gpu=True) if aborted else WorkerError(message)


def run_job(function: Callable[[Report], T], role: str, task: Task, *, online: bool = False) -> T:
    """Run `function` in a process of its own, with progress and cancel through `task`."""
    child = Child(partial(_send_result, function), role, online=online)
    try:
        return cast(T, child.wait(task))
    finally:
        child.close()


def _send_result(function: Callable[[Report], object], parent: Parent) -> None:
    parent.send(function(parent.report))
