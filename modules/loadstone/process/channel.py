"""Objects over a pair of pipes. Both ends are Loadstone's own processes, so pickle is safe here."""

import pickle
import struct
import threading
from typing import IO, Any

_LENGTH = struct.Struct("<Q")


class Channel:
    """Any thread may send; one thread receives."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._sending:
            self._outgoing.write(_LENGTH.pack(len(data)) + data)
            self._outgoing.flush()

    def receive_bytes(self) -> bytes:
        """Raises EOFError once the other end has gone."""
        return self._read(_LENGTH.unpack(self._read(_LENGTH.size))[0])

    def receive(self) -> Any:
        return pickle.loads(self.receive_bytes())

    def _read(self, count: int) -> bytes:
        data = self._incoming.read(count)
        if len(data) < count:
            raise EOFError
        return data
