"""Takes the steps, times them, and from that chooses the next ones' threads and size."""

import time
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from loadstone.engine.runtime import FloatArray, Interruptible, Runtime, Span
from loadstone.engine.tuning.measured import Measured
from loadstone.engine.tuning.step_costs import StepCosts
from loadstone.engine.tuning.step_size import StepSize
from loadstone.engine.tuning.threads import Threads

_LONGEST_STEP_SECONDS = 8  # a prompt's progress shows between steps, and an interrupted step is lost
_FEWEST_OF_A_PROMPT = 32  # tokens. A shorter one is read as a reply's step is


class Tuner:
    def __init__(
        self,
        runtime: Runtime,
        measured: Measured | None = None,
        use_threads: Callable[[int], None] | None = None,
        is_wanted_back: Callable[[], bool] = lambda: False,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """With no `use_threads`, their number stays. `is_wanted_back` tells that a long step should be given up."""
        facts, measured = runtime.facts, measured or Measured()
        self._runtime, self._is_wanted_back, self.clock = runtime, is_wanted_back, clock
        self.costs = StepCosts()
        self._threads = Threads(facts.threads, use_threads, measured) if use_threads and facts.threads > 1 else None
        self._sizes = StepSize(facts.step_tokens, facts.long_step_tokens, measured) if facts.long_step_tokens else None

    def long_step(self, unread: int) -> int:
        """How much to read in a step that nothing else waits for."""
        if not self._sizes:
            return self._runtime.facts.step_tokens
        return self._sizes.choose(unread, self.costs.tokens_within(_LONGEST_STEP_SECONDS))

    def run(self, spans: Sequence[Span]) -> list[FloatArray] | None:
        """None if the step was long, and has been given up."""
        tokens, wanted = sum(len(span.content) for span in spans), sum(span.logits for span in spans)
        is_prompt = tokens - wanted >= _FEWEST_OF_A_PROMPT
        if self._threads:
            self._threads.before_step(tokens, replies=len(spans), is_prompt=is_prompt)
        started = self.clock()
        is_text = not any(isinstance(span.content, np.ndarray) for span in spans)  # a picture may be read whole
        if tokens <= self._runtime.facts.step_tokens or not is_text:
            results = self._runtime.run(spans)
        elif (unless := cast(Interruptible, self._runtime).run_unless(spans, self._is_wanted_back)) is None:
            return None
        else:
            results = unless
        seconds = self.clock() - started
        if self._threads:
            self._threads.after_step(tokens, seconds)
        if wanted <= len(spans):  # not with drafts, or a prompt's scores
            self.costs.record(tokens, seconds)
            if self._sizes and len(spans) == 1 and is_text:
                self._sizes.record(tokens, spans[0].position, seconds)
        return results

    def remember(self) -> None:
        if self._threads:
            self._threads.remember()
