"""The generation loop: which requests run in each step, and how much of each. It touches no tensor."""

import math
from collections.abc import Iterator
from typing import cast

from loadstone.engine.fairness import fair_order, surplus, who_gives_way
from loadstone.engine.pictures import PictureCache
from loadstone.engine.prefix_cache import PrefixCache, Slot, shared_length
from loadstone.engine.prefix_check import PrefixWriter
from loadstone.engine.runtime import Checkpointing, FloatArray, Overlapping, Runtime, Seeing, Snapshot, Span
from loadstone.engine.sequence import Sequence
from loadstone.engine.speculative.proposer import Drafts, Proposer
from loadstone.engine.steering import Steering, Turns
from loadstone.engine.tuning.tuner import Tuner
from loadstone.errors import LoadstoneError

# A request joins running ones only with this much context to spare, or it would soon be sent back.
_JOINING_ROOM = 64
# It waits for a running one that is about to read this much of its own prompt.
_WORTH_SHARING = 32
# For this long after someone has had to share with a greedier party, steps stay short: a newcomer waits for one to end.
_CONTENDED_SECONDS = 30
_PICTURE_WAIT_SECONDS = 0.05  # between looks at new requests, while all that run wait for a picture


class Scheduler:
    """Running requests share the context. When it fills, the last in fair order waits, and resumes later."""

    def __init__(
        self,
        runtime: Runtime,
        proposer: Proposer | None = None,
        cache: PrefixCache | None = None,
        tuner: Tuner | None = None,
    ) -> None:
        self._runtime, self._cache, self._tuner = runtime, cache or PrefixCache(runtime), tuner or Tuner(runtime)
        self._clock, self._costs = self._tuner.clock, self._tuner.costs
        self._proposer = proposer if runtime.facts.verifies_drafts else None
        self._prefixes, self._pictures = PrefixWriter(runtime), None
        self._steering, self._turns = Steering(runtime), Turns()
        if runtime.facts.sees:  # a GPU is quick, and CUDA's graphs cannot be recorded while another thread works
            in_background = "CPU" in runtime.facts.device
            self._pictures = PictureCache(cast(Seeing, runtime).pictures, in_background=in_background)
        self._waiting: list[Sequence] = []
        self._ahead: list[Sequence] = []  # those that wait until there is nothing else to do
        self._running: dict[Sequence, Slot] = {}  # oldest first
        self._last_served: dict[Sequence, int] = {}  # the number of the step, for those that are running
        self._interrupted: Sequence | None = None  # it takes no more long steps, so it loses one at the most
        self._steps, self._contended_until = 0, -math.inf
        self._is_steady = False  # the last step held a token of every request, and none has come or gone since
        if runtime.facts.overlaps:
            cast(Overlapping, runtime).meanwhile = self._send_written

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running or self._ahead)

    def add(self, sequence: Sequence) -> None:
        self._is_steady, sequence.may_send_late = False, self._runtime.facts.overlaps
        if sequence.is_ahead:
            self._ahead.append(sequence)
            return
        for other in [one for one in self._running if one.is_ahead]:
            self._send_back(other)
        self._waiting.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        sequence.end("cancelled")
        if sequence in self._running:
            self._leave(sequence)
        else:
            (self._ahead if sequence.is_ahead else self._waiting).remove(sequence)

    def forget(self) -> None:
        """Empty the cache, when what it holds was computed with other weights. Nothing may be running."""
        self._cache.clear()
        self._steering.use(None)

    def saving(self, new_share: float) -> Iterator[None]:
        """As `PrefixCache.saving`. No step may be taken until it is done with."""
        self._tuner.remember()
        return self._cache.saving(new_share)

    def step(self) -> None:
        if self._is_steady and self._room() >= 0:
            batch = {
                one: one.span(slot.number, len(slot.keys), one.keys[-1:], 1) for one, slot in self._running.items()
            }
        else:
            self._share_context()
            batch = self._batch(self._turns.who_may_run(self._last_served, self._clock()))
            self._is_steady = bool(batch) and self._only_writes(batch) and not (self._waiting or surplus(batch))
        if not batch:
            self._send_written()
            if self._pictures:
                self._pictures.wait(_PICTURE_WAIT_SECONDS)
            return
        self._steps += 1
        self._last_served |= dict.fromkeys(batch, self._steps)
        self._steering.use(next(iter(batch)).control_vector)
        may_draft = any(one.draft_budget for one in batch) and (self._is_steady or self._only_writes(batch))
        proposer = self._proposer if may_draft else None
        drafts = self._with_drafts(batch, proposer) if proposer else {}
        drafted = sum(map(len, drafts.values()))
        self._cache.shrink_idle_to(self._room() - drafted)
        started = self._clock()
        checkpoints = {one: self._checkpoint_before(one, draft) for one, draft in drafts.items()}
        if (results := self._tuner.run([*batch.values()])) is None:
            (self._interrupted,) = batch
            return
        if proposer:
            proposer.record(len(batch), drafted, self._clock() - started)
        for (sequence, span), logits in zip(batch.items(), results, strict=True):
            self._take(sequence, span, logits, drafts.get(sequence, []), checkpoints.get(sequence))

    def _take(
        self, sequence: Sequence, span: Span, logits: FloatArray, draft: list[int], checkpoint: Snapshot | None
    ) -> None:
        slot, end = self._running[sequence], span.position + len(span.content) - len(draft)
        slot.keys += sequence.keys[span.position : end] + draft
        sequence.take(logits, draft)
        if draft and (accepted := shared_length(draft, sequence.keys[end:])) < len(draft):
            if checkpoint is None:
                self._cache.truncate(slot, end + accepted)
            else:  # the next step reads the accepted tokens again
                self._cache.roll_back(slot, span.position, checkpoint)
            self._is_steady &= self._unread(sequence) == 1
        if sequence.failed:  # what it has read may hold NaNs
            self._cache.discard(slot)
        self._cache.checkpoint_if_due(slot)
        if sequence.done:
            self._leave(sequence)
        elif not slot.keys:  # it could not go back, and starts over
            self._send_back(sequence)
        elif not len(logits):
            sequence.report_reading(end)

    def _send_written(self) -> None:
        for sequence in self._running:
            sequence.send_written()

    def _unread(self, sequence: Sequence) -> int:
        return len(sequence.keys) - len(self._running[sequence].keys)

    def _batch(self, running: list[Sequence]) -> dict[Sequence, Span]:
        """Whoever runs more replies than someone else gets, for those, only what hardly slows the step."""
        extra, batch = surplus(running) if len(running) > 1 else set(), dict[Sequence, Span]()
        # Those with the least to read go first, so that a long prompt holds up no reply.
        in_turn = sorted(running, key=self._last_served.__getitem__)
        first = sorted((one for one in in_turn if one not in extra), key=self._unread)
        budget = self._runtime.facts.step_tokens
        if extra:
            self._contended_until = self._clock() + _CONTENDED_SECONDS
        if self._clock() < self._contended_until:
            budget = min(budget, self._costs.short_step())
        elif len(self._running) == len(running) == 1 and self._may_take_long_steps(running[0]):
            budget = self._tuner.long_step(self._unread(running[0]))
        replies = sum(sequence.is_writing and self._unread(sequence) == 1 for sequence in running)
        if 0 < replies < len(running) or any(sequence.is_ahead for sequence in running):
            budget = min(budget, replies + self._costs.chunk_beside_replies())
        budget = self._fill(batch, first, budget)
        if extra:
            self._fill(batch, [one for one in in_turn if one in extra], min(budget, self._costs.cheap_tokens()))
        return batch

    def _may_take_long_steps(self, sequence: Sequence) -> bool:
        is_long = self._unread(sequence) > self._runtime.facts.step_tokens
        is_plain = is_long and sequence.has_only_tokens_from(len(self._running[sequence].keys))
        return is_plain and not (sequence.is_ahead or sequence is self._interrupted)

    def _fill(self, batch: dict[Sequence, Span], sequences: list[Sequence], budget: int) -> int:
        """Returns what is left of the budget."""
        has_first_token = False
        for sequence in sequences:
            slot = self._running[sequence]
            most = min(budget, slot.stops[0] - len(slot.keys)) if slot.stops else budget
            is_whole = self._unread(sequence) <= budget
            # A first token is not kept waiting for a part of another prompt.
            if budget > 0 and (is_whole or not has_first_token):
                if (span := self._next_span(sequence, slot, most)) is None:
                    continue
                batch[sequence] = span
                budget -= len(span.content)
                has_first_token |= is_whole and not sequence.is_writing
        return budget

    def _next_span(self, sequence: Sequence, slot: Slot, most: int) -> Span | None:
        try:
            return sequence.next_span(slot.number, len(slot.keys), most, self._pictures)
        except LoadstoneError as error:
            self._leave(sequence)
            sequence.fail(error)
            return None

    def _only_writes(self, batch: dict[Sequence, Span]) -> bool:
        """Beside a prompt, a step's spare capacity is in use already."""
        return len(batch) == len(self._running) and all(one.is_writing and self._unread(one) == 1 for one in batch)

    def _with_drafts(self, batch: dict[Sequence, Span], proposer: Proposer) -> Drafts:
        """Adds them to the batch."""
        is_contended = self._clock() < self._contended_until
        most = min(self._runtime.facts.step_tokens, self._costs.short_step() if is_contended else math.inf) - len(batch)
        drafts = proposer.propose({one: span.sequence for one, span in batch.items()}, min(int(most), self._room()))
        for sequence, draft in drafts.items():
            span = batch[sequence]
            batch[sequence] = sequence.span(span.sequence, span.position, [sequence.keys[-1], *draft], 1 + len(draft))
        return drafts

    def _checkpoint_before(self, sequence: Sequence, draft: list[int]) -> Snapshot | None:
        if (most := self._runtime.facts.takes_back) is None or len(draft) <= most:
            return None
        return cast(Checkpointing, self._runtime).checkpoint(self._running[sequence].number)

    def _share_context(self) -> None:
        if self._ahead and not (self._waiting or self._running):
            self._waiting.append(self._ahead.pop())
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
            slot = self._cache.acquire(keys, sequence.cache_owner, room, sequence.boundaries, sequence.cache_folder)
            self._running[sequence] = slot
            slot.stops = [length for length in slot.stops if sequence.can_pause_at(length)]
            self._last_served[sequence] = self._steps
            sequence.start(len(slot.keys))
            self._set_up(sequence, slot)
        for place, sequence in enumerate(self._queue(), 1):
            sequence.report_place(place)

    def _set_up(self, sequence: Sequence, slot: Slot) -> None:
        try:
            if sequence.control_vector and not slot.keys:  # what is in the cache has passed this check
                self._steering.check(slot.number)
            if sequence.prefix is not None and len(slot.keys) < len(sequence.prefix):
                self._cache.truncate(slot, 0)
                if not self._prefixes.is_checked:
                    self._steering.use(None)
                self._prefixes.write(slot.number, sequence.prefix)
                slot.keys = sequence.keys[: len(sequence.prefix)]
                self._cache.checkpoint_if_due(slot)
        except LoadstoneError as error:
            self._leave(sequence)
            sequence.fail(error)

    def _queue(self) -> list[Sequence]:
        if not self._waiting:
            return []
        return [one for one in fair_order([*self._running, *self._waiting]) if one not in self._running]

    def _can_join(self, sequence: Sequence) -> bool:
        return self._cache.has_idle_slot and (not self._running or self._room() - len(sequence.keys) >= _JOINING_ROOM)

    def _send_back(self, sequence: Sequence) -> None:
        self._leave(sequence)
        (self._ahead if sequence.is_ahead else self._waiting).insert(0, sequence)

    def _leave(self, sequence: Sequence) -> None:
        sequence.send_written()
        self._is_steady = False
        self._cache.release(self._running.pop(sequence))
        del self._last_served[sequence]
        self._interrupted = None if sequence is self._interrupted else self._interrupted
        if self._proposer:
            self._proposer.leave(sequence)

    def _is_being_read(self, sequence: Sequence) -> bool:
        ends = ((other, len(slot.keys) + _WORTH_SHARING) for other, slot in self._running.items())
        return any(
            end <= min(sequence.reusable, len(other.keys)) and sequence.keys[:end] == other.keys[:end]
            for other, end in ends
            if other.cache_owner == sequence.cache_owner
        )

    def _room(self) -> int:
        return self._runtime.facts.context_length - sum(len(sequence.keys) for sequence in self._running)
