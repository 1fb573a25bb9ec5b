"""Drafts with a smaller model of the same vocabulary."""

import statistics
import time
from collections import deque

from loadstone.engine.prefix_cache import shared_length
from loadstone.engine.runtime import OpenRuntime, Runtime, Span
from loadstone.engine.tokenizers.base import Tokenizer
from loadstone.errors import LoadError
from loadstone.tasks import Report


class DraftModel:
    def __init__(self, runtime: Runtime, vocab_size: int) -> None:
        self.runtime = runtime
        self._shared_ids = min(vocab_size, runtime.facts.vocab_size)  # models pad their tables differently
        self._held: list[int] = []
        self._owner = ""
        self._seconds: deque[float] = deque(maxlen=9)

    @property
    def seconds(self) -> float:
        """For one token."""
        return statistics.median(self._seconds) if self._seconds else 0.0

    def draft(self, keys: list[int], owner: str, count: int) -> list[int]:
        if len(keys) + count > self.runtime.facts.context_length:
            return []
        tokens = [key if key < self._shared_ids else 0 for key in keys if key >= 0]  # soft prompts are for one model
        kept, self._owner = shared_length(self._held, tokens[:-1]) if owner == self._owner else 0, owner
        if kept < len(self._held):
            del self._held[self.runtime.truncate(0, kept) :]
        unread, step = tokens[len(self._held) :], self.runtime.facts.step_tokens
        if len(unread) > step:  # it catches up a chunk at a time, so that the reply goes on and can be stopped
            self._read(unread[:step])
            return []
        draft = [self._read(unread)]
        while len(draft) < count:
            draft.append(self._read(draft[-1:]))
        return draft

    def _read(self, tokens: list[int]) -> int:
        """Returns the likeliest next token."""
        started = time.perf_counter()
        (logits,) = self.runtime.run([Span(0, len(self._held), tokens, 1)])
        self._held += tokens
        if len(tokens) == 1:
            self._seconds.append(time.perf_counter() - started)
        return int(logits[0, : self._shared_ids].argmax())


def open_draft_model(open_draft: OpenRuntime, main: Runtime, tokenizer: Tokenizer, report: Report) -> DraftModel:
    if not main.facts.verifies_drafts:
        raise LoadError("This model cannot check a draft on this loader. Use llama.cpp, or unset draft_model.")
    runtime, own = open_draft(report)
    if not runtime.facts.verifies_drafts or runtime.facts.takes_back is not None:
        raise LoadError("The draft model cannot take a token back. Choose a plain transformer, or unset draft_model.")
    size = min(main.facts.vocab_size, runtime.facts.vocab_size)
    sample = range(0, size, max(1, size // 500))
    # Models of one family may differ in a few control tokens.
    if sum(own.piece(token) != tokenizer.piece(token) for token in sample) > len(sample) // 20:
        raise LoadError(
            "The draft model has another vocabulary. Choose a smaller model of the same family, or unset draft_model."
        )
    return DraftModel(runtime, main.facts.vocab_size)
