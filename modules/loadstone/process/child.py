"""The inside of every child process. It runs the function that its parent sends, and dies with the parent."""

import faulthandler
import os
import pickle
import queue
import shutil
import signal
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from loadstone.errors import LoadstoneError
from loadstone.process.channel import Channel


@dataclass(frozen=True)
class Progress:
    detail: str
    fraction: float | None


class Parent:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._leftovers: Path | None = None
        threading.Thread(target=self._listen, daemon=True).start()

    def remove_when_orphaned(self, folder: Path | None) -> None:
        self._leftovers = folder

    def send(self, message: object) -> None:
        try:
            self._channel.send(message)
        except OSError:
            _die(self._leftovers)

    def report(self, detail: str, fraction: float | None = None) -> None:
        self.send(Progress(detail, fraction))

    def receive(self) -> Any:
        # Unpickling can import heavy modules, so it is kept off the thread that watches the parent.
        return pickle.loads(self._inbox.get())

    def _listen(self) -> None:
        try:
            while True:
                self._inbox.put(self._channel.receive_bytes())
        except (EOFError, OSError):
            _die(self._leftovers)


def _die(leftovers: Path | None) -> NoReturn:
    """End at once, with any programs that this process started."""
    if leftovers:
        shutil.rmtree(leftovers, ignore_errors=True)
    if sys.platform == "win32":
        import psutil

        for process in psutil.Process().children(recursive=True):
            process.kill()
    else:
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)


def limit_memory(more_bytes: int) -> None:
    """Only Linux can. A limit that the user has set stands."""
    if sys.platform == "linux":
        import resource

        import psutil

        if resource.getrlimit(resource.RLIMIT_AS)[1] == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + more_bytes,) * 2)


def give_way() -> None:
    """Take the lowest priority. Linux weighs sessions against each other first, so one of our own is lowered too."""
    import psutil

    with suppress(OSError, psutil.Error):
        psutil.Process().nice(getattr(psutil, "IDLE_PRIORITY_CLASS", 19))
        if sys.platform == "linux" and os.getsid(0) == os.getpid():
            Path("/proc/self/autogroup").write_text("19")


def name_process(role: str) -> None:
    """For `top` and the like. A fork's command line is the warm worker's."""
    with suppress(OSError):
        Path("/proc/self/comm").write_text(f"lds {role}")


def main() -> NoReturn:
    name_process(sys.argv[-1])
    # The pipes move out of the way of libraries that print or read.
    channel = Channel(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable(all_threads=False)
    parent = Parent(channel)
    try:
        parent.receive()(parent)
    except LoadstoneError as error:
        parent.send(error)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
