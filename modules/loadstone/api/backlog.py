"""What a stream has made and its client has not read yet."""

import asyncio
import time
from collections import deque

from starlette.types import Send

_WRITE_BYTES = 64 * 1024


class Backlog:
    """Adding never waits, so a reply runs at the model's pace and not at its reader's."""

    def __init__(self) -> None:
        self.size = 0
        self._parts, self._changed = deque[bytes](), asyncio.Event()
        self._is_finished = False
        self._writing_since: float | None = None

    @property
    def stalled_seconds(self) -> float:
        """For how long the client's connection has taken nothing."""
        return 0.0 if self._writing_since is None else time.monotonic() - self._writing_since

    def add(self, lines: list[str]) -> None:
        if data := "".join(lines).encode():
            self._parts += (data[start : start + _WRITE_BYTES] for start in range(0, len(data), _WRITE_BYTES))
            self.size += len(data)
            self._changed.set()

    def finish(self) -> None:
        self._is_finished = True
        self._changed.set()

    async def send_all(self, send: Send) -> None:
        """Returns once it is finished and empty."""
        more = True
        while more:
            await self._changed.wait()
            # What is waiting leaves in one write: each wakes the client, which may share these cores.
            body = bytearray()
            while self._parts and len(body) < _WRITE_BYTES:
                body += self._parts.popleft()
            if not self._parts:
                self._changed.clear()
            more, self._writing_since = bool(self._parts) or not self._is_finished, time.monotonic()
            await send({"type": "http.response.body", "body": bytes(body), "more_body": more})
            self.size, self._writing_since = self.size - len(body), None
            await asyncio.sleep(0)  # a send to a quick reader does not let other requests in
