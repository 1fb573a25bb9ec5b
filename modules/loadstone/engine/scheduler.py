"""The generation loop: which requests run in each step, and how much of each. It touches no tensor."""

import math
import time
from collections.abc import Callable

from loadstone.engine.fairness import fair_order, surplus, who_gives_way
from loadstone.engine.prefix_cache import PrefixCache, Slot, shared_length
from loadstone.engine.runtime import Runtime, Span
from loadstone.engine.sequence import Sequence
from loadstone.engine.speculative.proposer import Proposer
from loadstone.engine.step_costs import StepCosts

# A request joins running ones only with this much context to spare, or it would soon be sent back.
_JOINING_ROOM = 64
# It waits for a running one that is about to read this much of its own prompt.
_WORTH_SHARING = 32
# For this long after someone has had to share with a greedier party, steps stay short: a newcomer waits for one to end.
_CONTENDED_SECONDS = 30


class Scheduler:
    """Running requests share the context. When it fills, the last in fair order waits, and resumes later."""

    def __init__(
        self,
        runtime: Runtime,
        proposer: Proposer | None = None,
        swap_bytes: int = 0,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._runtime, self._clock = runtime, clock
        self._proposer = proposer if runtime.facts.verifies_drafts else None
        self._cache = PrefixCache(runtime, swap_bytes)
        self._costs = StepCosts(on_cpu="CPU" in runtime.facts.device)
        self._waiting: list[Sequence] = []
        self._running: dict[Sequence, Slot] = {}  # oldest first
        self._last_served: dict[Sequence, int] = {}  # the number of the step, for those that are running
        self._steps, self._contended_until = 0, -math.inf

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        if sequence in self._running:
            self._leave(sequence)
        else:
            self._waiting.remove(sequence)
        sequence.end("cancelled")

    def forget(self) -> None:
        """Empty the cache, when what it holds was computed with other weights. Nothing may be running."""
        self._cache.clear()

    def step(self) -> None:
        self._share_context()
        batch = self._batch()
        self._steps += 1
        self._last_served |= dict.fromkeys(batch, self._steps)
        draft = self._draft()
        if draft:
            ((sequence, span),) = batch.items()
            batch = {sequence: Span(span.sequence, span.position, [*sequence.keys[-1:], *draft], 1 + len(draft))}
        self._cache.shrink_idle_to(self._room() - len(draft))
        started = self._clock()
        results = self._runtime.run([*batch.values()])
        tokens = sum(len(span.content) for span in batch.values())
        self._costs.record(tokens, self._clock() - started, check=bool(draft))
        for (sequence, span), logits in zip(batch.items(), results, strict=True):
            slot, end = self._running[sequence], span.position + len(span.content) - len(draft)
            slot.keys += sequence.keys[span.position : end] + draft
            sequence.take(logits, draft)
            if draft:
                self._cache.truncate(slot, end + shared_length(draft, sequence.keys[end:]))
            if sequence.failed:  # what it has read may hold NaNs
                self._cache.discard(slot)
            self._cache.checkpoint_if_due(slot)
            if sequence.done:
                self._leave(sequence)
            elif not len(logits):
                sequence.report_reading(end)

    def _unread(self, sequence: Sequence) -> int:
        return len(sequence.keys) - len(self._running[sequence].keys)

    def _batch(self) -> dict[Sequence, Span]:
        """Whoever runs more replies than someone else gets, for those, only what hardly slows the step."""
        extra, batch = surplus(self._running), dict[Sequence, Span]()
        # Those with the least to read go first, so that a long prompt holds up no reply.
        in_turn = sorted(self._running, key=self._last_served.__getitem__)
        first = sorted((one for one in in_turn if one not in extra), key=self._unread)
        budget = self._runtime.facts.step_tokens
        if extra:
            self._contended_until = self._clock() + _CONTENDED_SECONDS
        if self._clock() < self._contended_until:
            budget = min(budget, self._costs.short_step())
        if replies := sum(sequence.is_writing and self._unread(sequence) == 1 for sequence in self._running):
            budget = min(budget, replies + self._costs.chunk_beside_replies())
        budget = self._fill(batch, first, budget)
        if extra:
            self._fill(batch, [one for one in in_turn if one in extra], min(budget, self._costs.cheap_tokens()))
        return batch

    def _fill(self, batch: dict[Sequence, Span], sequences: list[Sequence], budget: int) -> int:
        """Returns what is left of the budget."""
        has_first_token = False
        for sequence in sequences:
            slot = self._running[sequence]
            most = min(budget, slot.stops[0] - len(slot.keys)) if slot.stops else budget
            is_whole = self._unread(sequence) <= budget
            # A first token is not kept waiting for a part of another prompt.
            if budget > 0 and (is_whole or not has_first_token):
                batch[sequence] = span = sequence.next_span(slot.number, len(slot.keys), most)
                budget -= len(span.content)
                has_first_token |= is_whole and not sequence.is_writing
        return budget

    def _draft(self) -> list[int]:
        """Only for a reply that is alone. Beside others, a step's spare capacity is in use already."""
        if self._proposer is None or len(self._running) > 1:
            return []
        (sequence,) = self._running
        most = min(sequence.draft_budget, self._runtime.facts.step_tokens - 1)
        if not most or self._unread(sequence) != 1:
            return []
        return self._proposer.propose(sequence.keys, sequence.owner, most, self._costs)

    def _share_context(self) -> None:
        while self._room() < 0:
            self._send_back(fair_order(self._running)[-1])
        for sequence in self._queue():
            if self._is_being_read(sequence):
                continue
            while not self._can_join(sequence) and (other := who_gives_way(sequence, self._running)):
                self._send_back(other)
            if not self._can_join(sequence):
                break
            keys, room = sequence.keys[: sequence.reusable], self._room() - len(sequence.keys)
            self._waiting.remove(sequence)
            self._running[sequence] = slot = self._cache.acquire(keys, sequence.owner, room, sequence.boundaries)
            self._last_served[sequence] = self._steps
            sequence.start(len(slot.keys))
        for place, sequence in enumerate(self._queue(), 1):
            sequence.report_place(place)

    def _queue(self) -> list[Sequence]:
        if not self._waiting:
            return []
        return [one for one in fair_order([*self._running, *self._waiting]) if one not in self._running]

    def _can_join(self, sequence: Sequence) -> bool:
        return self._cache.has_idle_slot and (not self._running or self._room() - len(sequence.keys) >= _JOINING_ROOM)

    def _send_back(self, sequence: Sequence) -> None:
        self._leave(sequence)
        self._waiting.insert(0, sequence)

    def _leave(self, sequence: Sequence) -> None:
        self._cache.release(self._running.pop(sequence))
        del self._last_served[sequence]

    def _is_being_read(self, sequence: Sequence) -> bool:
        ends = ((other, len(slot.keys) + _WORTH_SHARING) for other, slot in self._running.items())
        return any(
            end <= min(sequence.reusable, len(other.keys)) and sequence.keys[:end] == other.keys[:end]
            for other, end in ends
            if other.owner == sequence.owner
        )

    def _room(self) -> int:
        return self._runtime.facts.context_length - sum(len(sequence.keys) for sequence in self._running)
