"""The generation loop: which requests run in each step, and how much of each. It touches no tensor."""

import time
from collections import deque
from collections.abc import Callable

from loadstone.engine.prefix_cache import PrefixCache, Slot, shared_length
from loadstone.engine.runtime import Runtime, Span
from loadstone.engine.sequence import Sequence
from loadstone.engine.speculation.guesser import Guesser
from loadstone.engine.step_costs import StepCosts

# A request joins running ones only with this much context to spare, or it would soon be sent back.
_JOINING_ROOM = 64
# It waits for a running one that is about to read this much of its own prompt.
_WORTH_SHARING = 32


class Scheduler:
    """Running requests share the context. When it fills, the newest goes back to wait, and resumes later."""

    def __init__(
        self,
        runtime: Runtime,
        guesser: Guesser | None = None,
        parking_bytes: int = 0,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._runtime, self._clock = runtime, clock
        self._guesser = guesser if runtime.facts.checks_guesses else None
        self._cache = PrefixCache(runtime, parking_bytes)
        self._costs = StepCosts(on_cpu="CPU" in runtime.facts.device)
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
        self._cache.clear()

    def step(self) -> None:
        self._share_context()
        batch = self._batch()
        guess = self._guess()
        if guess:
            ((sequence, span),) = batch.items()
            batch = {sequence: Span(span.sequence, span.position, [*sequence.keys[-1:], *guess], 1 + len(guess))}
        self._cache.shrink_idle_to(self._room() - len(guess))
        started = self._clock()
        results = self._runtime.run([*batch.values()])
        tokens = sum(len(span.content) for span in batch.values())
        self._costs.record(tokens, self._clock() - started, check=bool(guess))
        for (sequence, span), logits in zip(batch.items(), results, strict=True):
            slot, end = self._running[sequence], span.position + len(span.content) - len(guess)
            slot.keys += sequence.keys[span.position : end] + guess
            sequence.take(logits, guess)
            if guess:
                self._cache.cut(slot, end + shared_length(guess, sequence.keys[end:]))
            if sequence.failed:  # what it has read may hold NaNs
                self._cache.cut(slot, 0)
            if sequence.done:
                self._cache.release(self._running.pop(sequence))
            elif not len(logits):
                sequence.report_reading(end)

    def _unread(self, sequence: Sequence) -> int:
        return len(sequence.keys) - len(self._running[sequence].keys)

    def _batch(self) -> dict[Sequence, Span]:
        # Those with the least to read go first, so that a long prompt holds up no reply.
        in_order, budget, batch = sorted(self._running, key=self._unread), self._runtime.facts.step_tokens, {}
        if replies := sum(sequence.is_writing and self._unread(sequence) == 1 for sequence in in_order):
            budget = min(budget, replies + self._costs.chunk_beside_replies())
        for sequence in in_order:
            if budget > 0:
                slot = self._running[sequence]
                batch[sequence] = span = sequence.next_span(slot.number, len(slot.keys), budget)
                budget -= len(span.content)
        return batch

    def _guess(self) -> list[int]:
        """Only for a reply that is alone. Beside others, a step's spare capacity is in use already."""
        if self._guesser is None or len(self._running) > 1:
            return []
        (sequence,) = self._running
        most = min(sequence.guessable, self._runtime.facts.step_tokens - 1)
        return self._guesser.guess(sequence.keys, most, self._costs) if most and self._unread(sequence) == 1 else []

    def _share_context(self) -> None:
        while self._room() < 0:
            sequence, slot = self._running.popitem()
            self._cache.release(slot)
            self._waiting.appendleft(sequence)
        for sequence in list(self._waiting):
            room = self._room() - len(sequence.keys)
            if not self._cache.has_idle_slot or (self._running and room < _JOINING_ROOM):
                break
            if not self._is_being_read(sequence):
                self._waiting.remove(sequence)
                self._running[sequence] = slot = self._cache.acquire(sequence.keys[: sequence.reusable], room)
                sequence.start(len(slot.keys))
        for place, sequence in enumerate(self._waiting, 1):
            sequence.report_place(place)

    def _is_being_read(self, sequence: Sequence) -> bool:
        ends = ((other, len(slot.keys) + _WORTH_SHARING) for other, slot in self._running.items())
        return any(
            end <= min(sequence.reusable, len(other.keys)) and sequence.keys[:end] == other.keys[:end]
            for other, end in ends
        )

    def _room(self) -> int:
        return self._runtime.facts.context_length - sum(len(sequence.keys) for sequence in self._running)
