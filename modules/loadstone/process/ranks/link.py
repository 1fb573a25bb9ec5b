"""The connection between rank 0's server and a launched rank: JSON, one object a line, and a pulse."""

import json
import socket
import threading
from contextlib import suppress
from typing import Any

import psutil

from loadstone.settings import Launch

Message = dict[str, Any]
_LONGEST_LINE = 2**16


def control_port(launch: Launch) -> int:
    """torchrun keeps its own port for itself."""
    return launch.port + 1


def interface_to(address: str) -> str:
    """gloo and NCCL would go by the host's name, which often stands for the loopback interface."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # this only looks up the route
        own = probe.getsockname()[0]
    return next(
        (name for name, found in psutil.net_if_addrs().items() if any(one.address == own for one in found)), "lo"
    )


class Link:
    """Any thread may send; one thread receives."""

    def __init__(self, connection: socket.socket, patience: float) -> None:
        connection.settimeout(patience)
        self.own_address: str = connection.getsockname()[0]
        self._connection, self._lines = connection, connection.makefile("rb")
        self._sending, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._pulse, args=(patience / 5,), daemon=True).start()

    def send(self, **message: object) -> None:
        with self._sending, suppress(OSError):  # the receiver finds out
            self._connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> Message | None:
        """None once the other end has gone, fallen silent, or sent nonsense."""
        with suppress(OSError, ValueError, RecursionError):
            while (message := json.loads(self._lines.readline(_LONGEST_LINE))) == {}:
                pass
            if isinstance(message, dict):
                return message
        self.close()
        self._lines.close()
        return None

    def close(self) -> None:
        self._closed.set()
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()

    def _pulse(self, seconds: float) -> None:
        while not self._closed.wait(seconds):
            self.send()
