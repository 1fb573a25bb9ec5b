"""A process that has imported PyTorch ahead of time, which is most of a small model's load."""

import json
import os
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from loadstone.hardware import system_memory
from loadstone.process.child import Parent
from loadstone.process.fork import Fork
from loadstone.process.fork_server import LONGEST_REQUEST, READY, import_pytorch
from loadstone.process.launching import child_environment, launch
from loadstone.process.parent import Child
from loadstone.tasks import Task
from loadstone.units import GIB

_MEMORY_TO_START = 3 * GIB
# Asking CUDA itself whether there is a GPU would start it.
_ENVIRONMENT = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


class WarmWorker:
    """On Linux it forks, and so serves again and again. Elsewhere it becomes the child, and another takes its place."""

    def __init__(self, *, enabled: bool, forks: bool = sys.platform == "linux") -> None:
        self._enabled, self._forks = enabled, forks
        self._server: _ForkServer | None = None
        self._waiting: Child | None = None
        self._lock = threading.RLock()

    def warm(self) -> None:
        """Starts one, if there is none and memory allows."""
        with self._lock:
            if self._server or self._waiting or not self._enabled or system_memory()[1] < _MEMORY_TO_START:
                return
            if self._forks:
                self._server = _ForkServer()
            else:
                self._waiting = Child(_wait_for_work, "spare")

    def child(
        self, function: Callable[[Parent], None], role: str, environment: Mapping[str, str], task: Task | None
    ) -> Child:
        with self._lock:
            if self._forks:
                self.warm()
            server, waiting, self._waiting = self._server, self._waiting, None
        if waiting and waiting.is_running:
            waiting.role = role
            waiting.send(child_environment(environment))
            waiting.send(function)
            return waiting
        if server and (process := server.fork(role, child_environment(environment), task)):
            return Child(function, role, process=process)
        if server:
            self._forks = server.was_ready or self._server is not server
            self.dismiss()
        return Child(function, role, environment=environment)

    def dismiss(self) -> None:
        """Its children carry on."""
        with self._lock:
            leaving, self._server, self._waiting = self._server or self._waiting, None, None
        if leaving:
            leaving.close()

    def close(self) -> None:
        self._enabled = False
        self.dismiss()


def _wait_for_work(parent: Parent) -> None:
    import_pytorch()
    os.environ.update(parent.receive())
    parent.receive()(parent)


class _ForkServer:
    def __init__(self) -> None:
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            quiet = subprocess.DEVNULL
            environment = child_environment(_ENVIRONMENT)
            self._process = launch("fork_server", "spare", environment, stdin=theirs, stdout=quiet, stderr=quiet)
        self.was_ready = False
        self._lock = threading.Lock()

    def fork(self, role: str, environment: Mapping[str, str], task: Task | None) -> Fork | None:
        """None if it cannot."""
        request = json.dumps([role, environment]).encode()
        with suppress(OSError, ValueError):  # it has gone, or has been dismissed
            if len(request) < LONGEST_REQUEST and self._wait_until_ready(task):
                return Fork(partial(socket.send_fds, self._control, [request]))
        return None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._control.close()

    def _wait_until_ready(self, task: Task | None) -> bool:
        while not self.was_ready:
            if task:
                task.raise_if_cancelled()
                task.report("Starting PyTorch")
            with self._lock:
                watch = select.poll()
                watch.register(self._control, select.POLLIN)
                if not self.was_ready and watch.poll(50):
                    self.was_ready = self._control.recv(len(READY)) == READY
                    break
        return self.was_ready
