"""Lets a recurrent runtime go back, to a copy of the state that it had near the end of the last prompt."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from loadstone.engine.runtime import Adapter, FloatArray, Runtime, Span

# A prompt's last tokens open the reply, and the next turn's prompt may spell or split them differently.
_HELD_BACK = 6


class StateCheckpoints:
    """Half of the inner runtime's sequences hold the copies."""

    def __init__(self, inner: Runtime) -> None:
        self._inner, self._spare = inner, inner.facts.sequences // 2
        self._saved: dict[int, int] = {}  # sequence -> the length of its copy
        self.facts = replace(inner.facts, sequences=self._spare)

    def run(self, spans: Sequence[Span]) -> list[FloatArray]:
        heads, tails = {}, {span.sequence: span for span in spans}
        ending_prompts = [span for span in spans if span.logits and len(span.content) > 1]
        for span in ending_prompts:
            if (at := len(span.content) - _HELD_BACK) > 0:
                late = min(span.logits, _HELD_BACK)
                heads[span.sequence] = Span(span.sequence, span.position, span.content[:at], span.logits - late)
                tails[span.sequence] = Span(span.sequence, span.position + at, span.content[at:], late)
        early = dict(zip(heads, self._inner.run([*heads.values()]), strict=True))
        for span in ending_prompts:
            self._forget(span.sequence)
            if length := tails[span.sequence].position:
                self._inner.copy(span.sequence, span.sequence + self._spare)
                self._saved[span.sequence] = length
        results = zip(tails, self._inner.run([*tails.values()]), strict=True)
        return [np.concatenate([early[number], rows]) if number in early else rows for number, rows in results]

    def reach(self, sequence: int, length: int) -> int:
        """What `cut` would leave."""
        saved = self._saved.get(sequence, 0)
        return saved if saved <= length else 0

    def truncate(self, sequence: int, length: int) -> int:
        self._inner.truncate(sequence, 0)
        if self.reach(sequence, length):
            self._inner.copy(sequence + self._spare, sequence)
            return self._saved[sequence]
        self._forget(sequence)
        return 0

    def copy(self, source: int, target: int) -> None:
        self._inner.copy(source, target)
        if source in self._saved:
            self._inner.copy(source + self._spare, target + self._spare)
            self._saved[target] = self._saved[source]

    def set_adapter(self, adapter: Adapter | None) -> None:
        self._inner.set_adapter(adapter)

    def _forget(self, sequence: int) -> None:
        if self._saved.pop(sequence, 0):
            self._inner.truncate(sequence + self._spare, 0)
