"""The generation loop: which requests run in each step, and how much of each. It touches no tensor."""

from collections import deque

from loadstone.engine.prefix_cache import PrefixCache, Slot
from loadstone.engine.runtime import Runtime
from loadstone.engine.sequence import Sequence

# A request joins running ones only with this much context to spare, or it would soon be sent back.
_JOINING_ROOM = 64


class Scheduler:
    """Running requests share the context. When it fills, the newest goes back to wait, and resumes later."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._cache = PrefixCache(runtime)
        self._waiting: deque[Sequence] = deque()
        self._running: dict[Sequence, Slot] = {}  # oldest first

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        if sequence in self._running:
            self._cache.release(self._running.pop(sequence))
        else:
            self._waiting.remove(sequence)
        sequence.end("cancelled")

    def forget(self) -> None:
        """Empty the cache, when what it holds was computed with other weights. Nothing may be running."""
        self._cache.shrink_idle_to(0)

    def step(self) -> None:
        self._share_context()
        budget, batch = self._runtime.facts.step_tokens, []
        # Those with the least to read go first, so that a long prompt holds up no reply.
        for sequence, slot in sorted(self._running.items(), key=lambda item: len(item[0].keys) - len(item[1].keys)):
            if budget > 0:
                span = sequence.next_span(slot.number, len(slot.keys), budget)
                budget -= len(span.content)
                batch.append((sequence, slot, span))
        results = self._runtime.run([span for _, _, span in batch])
        for (sequence, slot, span), logits in zip(batch, results, strict=True):
            slot.keys += sequence.keys[span.position : span.position + len(span.content)]
            sequence.take(logits)
            if sequence.done:
                self._cache.release(self._running.pop(sequence))

    def _share_context(self) -> None:
        while self._room() < 0:
            sequence, slot = self._running.popitem()
            self._cache.release(slot)
            self._waiting.appendleft(sequence)
        while self._waiting and self._cache.has_idle_slot:
            if self._running and self._room() < len(self._waiting[0].keys) + _JOINING_ROOM:
                break
            sequence = self._waiting.popleft()
            slot = self._running[sequence] = self._cache.acquire(sequence.keys[: sequence.reusable])
            if sequence.cached_tokens is None:
                sequence.cached_tokens = len(slot.keys)
        self._cache.shrink_idle_to(self._room())

    def _room(self) -> int:
        return self._runtime.facts.context_length - sum(len(sequence.keys) for sequence in self._running)
