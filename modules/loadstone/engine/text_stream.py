"""Turns tokens' bytes into text that is safe to show: whole characters, and no piece of a stop string."""

import codecs
from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from loadstone.engine.events import Delta, TokenScore


class TextStream:
    def __init__(self, stop: Iterable[str] = (), *, drop_first_space: bool = False) -> None:
        self.stopped, self.stop_string = False, ""
        self._stop = [text for text in stop if text]
        self._drop_first_space = drop_first_space
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self._released = 0
        self._scores: deque[TokenScore] = deque()  # these wait for their text, or a stop string would leak in them

    def push(self, piece: bytes, score: TokenScore | None = None) -> Delta:
        if self._drop_first_space and piece:
            piece, self._drop_first_space = piece.removeprefix(b" "), False
        if score is not None:
            self._scores.append(replace(score, offset=self._released + len(self._held)))
        self._held += self._decoder.decode(piece)
        # The stop string that is completed first wins, however the text was split into tokens.
        if found := [(at + len(text), at) for text in self._stop if (at := self._held.find(text)) >= 0]:
            end, start = min(found)
            self.stopped, self.stop_string = True, self._held[start:end]
            return self._release(start)
        return self._release(self._start_of_possible_stop())

    def finish(self) -> Delta:
        """Whatever was held back in vain."""
        if self.stopped:
            return Delta("")
        return Delta(self._held + self._decoder.decode(b"", final=True), tuple(self._scores))

    def _start_of_possible_stop(self) -> int:
        for start in range(len(self._held)):
            tail = self._held[start:]
            if any(text.startswith(tail) for text in self._stop):
                return start
        return len(self._held)

    def _release(self, count: int) -> Delta:
        text, self._held = self._held[:count], self._held[count:]
        self._released += count
        scores = []
        while self._scores and self._scores[0].offset < self._released:
            scores.append(self._scores.popleft())
        return Delta(text, tuple(scores))
