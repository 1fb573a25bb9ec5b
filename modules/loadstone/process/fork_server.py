"""The inside of the warm worker on Linux. It imports PyTorch once, and forks for each child that needs it.

It has one thread and never computes, so neither OpenMP nor CUDA has started in it. Its standard input is a socket. A
request is a role and an environment, with four descriptors: the child's streams, and a pipe for its pid and status.
"""

import importlib
import json
import os
import signal
import socket
import sys
from contextlib import suppress
from typing import NoReturn

from loadstone.imports import quick_imports
from loadstone.process import child

# By name: this package knows nothing else of them.
_PRELOAD = ("loadstone.runtimes.opening", "loadstone.runtimes.torch.preload")
READY = b"ready"
LONGEST_REQUEST = 2**17


def import_pytorch() -> None:
    with quick_imports():
        for name in _PRELOAD:
            importlib.import_module(name)


def main() -> NoReturn:
    child.name_process("spare")
    control = socket.socket(fileno=os.dup(0))
    import_pytorch()
    if len(os.listdir("/proc/self/task")) > 1 or sys.modules["torch"].cuda.is_initialized():
        os._exit(1)  # some library has started what does not survive a fork
    serve(control)


def serve(control: socket.socket) -> NoReturn:
    reports: dict[int, int] = {}

    def reap(*_: object) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if (report := reports.pop(ended[0], None)) is not None:
                    _write(report, os.waitstatus_to_exitcode(ended[1]))
                    os.close(report)

    signal.signal(signal.SIGCHLD, reap)
    control.send(READY)
    while (request := socket.recv_fds(control, LONGEST_REQUEST, 4))[0]:
        *streams, report = request[1]
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD})  # until the child is in `reports`
        if not (pid := os.fork()):
            _become_child(request[0], streams, [control.detach(), report, *reports.values()])
        os.setpgid(pid, pid)
        reports[pid] = report
        _write(report, pid)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGCHLD})
        for stream in streams:
            os.close(stream)
    os._exit(0)


def _become_child(request: bytes, streams: list[int], others: list[int]) -> NoReturn:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGCHLD})
    os.setpgid(0, 0)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    for descriptor in (*streams, *others):
        os.close(descriptor)
    sys.argv[-1], environment = json.loads(request)
    os.environ.update(environment)
    child.main()


def _write(report: int, number: int) -> None:
    with suppress(OSError):
        os.write(report, b"%d\n" % number)
