"""Drafts with a smaller model of the same vocabulary, and rests while that does not pay."""

import statistics
import time
from collections import deque

from loadstone.engine.prefix_cache import shared_length
from loadstone.engine.runtime import OpenRuntime, Runtime, Span
from loadstone.engine.step_costs import StepCosts
from loadstone.engine.tokenizers.base import Tokenizer
from loadstone.errors import LoadError
from loadstone.tasks import Report

_ASSUMED_CHANCE, _ASSUMED_WEIGHT, _MEMORY = 0.8, 4.0, 0.97
_WORTHWHILE = 1.05
_TRIAL, _FIRST_REST, _LONGEST_REST = 3, 32, 1024  # tokens


class DraftModel:
    def __init__(self, runtime: Runtime, vocab_size: int) -> None:
        self._runtime = runtime
        self._shared_ids = min(vocab_size, runtime.facts.vocab_size)  # models pad their tables differently
        self._held: list[int] = []
        self._seconds: deque[float] = deque(maxlen=9)
        self.begin(keep_cache=True)

    def begin(self, *, keep_cache: bool) -> None:
        """A reply is judged by itself."""
        if self._held and not keep_cache:
            del self._held[self._runtime.truncate(0, 0) :]
        self._hits = self._tries = 0.0
        self._last: tuple[int, list[int]] = 0, []  # where the last draft began, and the draft
        self._rest, self._resting_until = _FIRST_REST, 0

    def propose(self, keys: list[int], most: int, costs: StepCosts) -> list[int]:
        self._score(keys)
        most = min(most, self._runtime.facts.context_length - len(keys))
        if len(keys) < self._resting_until or not (count := self._count(len(keys), most, costs)):
            return []
        tokens = [key if key < self._shared_ids else 0 for key in keys if key >= 0]  # soft prompts are for one model
        if (kept := shared_length(self._held, tokens[:-1])) < len(self._held):
            del self._held[self._runtime.truncate(0, kept) :]
        unread, step = tokens[len(self._held) :], self._runtime.facts.step_tokens
        if len(unread) > step:  # it catches up a chunk at a time, so that the reply goes on and can be stopped
            self._read(unread[:step])
            return []
        draft = [self._read(unread)]
        while len(draft) < count:
            draft.append(self._read(draft[-1:]))
        self._last, self._resting_until = (len(keys), draft), 0
        return draft

    def _count(self, length: int, most: int, costs: StepCosts) -> int:
        chance = (self._hits + _ASSUMED_CHANCE * _ASSUMED_WEIGHT) / (self._tries + _ASSUMED_WEIGHT)
        if (single := costs.single) is None or most < _TRIAL:
            return 0
        drafting = statistics.median(self._seconds) / single if self._seconds else 0.0
        count, gain = costs.best_draft(lambda _: chance, most, drafting)
        if gain >= _WORTHWHILE:
            self._rest = _FIRST_REST
            return count
        if self._resting_until:
            return _TRIAL
        self._resting_until, self._rest = length + self._rest, min(2 * self._rest, _LONGEST_REST)
        return 0

    def _score(self, keys: list[int]) -> None:
        (start, draft), self._last = self._last, (0, [])
        right = shared_length(draft, keys[start : start + len(draft)])
        for hit in ([True] * right + [False])[: len(draft)]:
            self._hits, self._tries = self._hits * _MEMORY + hit, self._tries * _MEMORY + 1

    def _read(self, tokens: list[int]) -> int:
        """Returns the likeliest next token."""
        started = time.perf_counter()
        (logits,) = self._runtime.run([Span(0, len(self._held), tokens, 1)])
        self._held += tokens
        if len(tokens) == 1:
            self._seconds.append(time.perf_counter() - started)
        return int(logits[0, : self._shared_ids].argmax())


def open_draft_model(open_draft: OpenRuntime, main: Runtime, tokenizer: Tokenizer, report: Report) -> DraftModel:
    if not main.facts.verifies_drafts:
        raise LoadError("This model cannot take a token back, so it cannot check a draft. Unset draft_model.")
    runtime, own = open_draft(report)
    if not runtime.facts.verifies_drafts:
        raise LoadError("The draft model cannot take a token back. Choose a plain transformer, or unset draft_model.")
    size = min(main.facts.vocab_size, runtime.facts.vocab_size)
    sample = range(0, size, max(1, size // 500))
    # Models of one family may differ in a few control tokens.
    if sum(own.piece(token) != tokenizer.piece(token) for token in sample) > len(sample) // 20:
        raise LoadError(
            "The draft model has another vocabulary. Choose a smaller model of the same family, or unset draft_model."
        )
    return DraftModel(runtime, main.facts.vocab_size)
