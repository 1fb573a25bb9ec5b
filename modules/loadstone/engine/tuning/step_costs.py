"""What steps of different sizes cost with this model on this machine, learnt from the steps that are taken."""

import statistics
from collections import deque

_PAUSE_SECONDS = 0.25  # the most that a reply should wait for another request's prompt
_SMALLEST_CHUNK = 16


class StepCosts:
    def __init__(self) -> None:
        self._singles: deque[float] = deque(maxlen=9)
        self._seconds_a_token = 0.0

    @property
    def single(self) -> float | None:
        """The seconds for one token."""
        return statistics.median(self._singles) if self._singles else None

    def record(self, tokens: int, seconds: float) -> None:
        if tokens == 1:
            self._singles.append(seconds)
        elif tokens >= _SMALLEST_CHUNK:
            self._seconds_a_token = seconds / tokens

    def tokens_within(self, seconds: float) -> int:
        """Of a prompt. 0 until one has been read."""
        return int(seconds / self._seconds_a_token) if self._seconds_a_token else 0

    def chunk_beside_replies(self) -> int:
        """How much of a prompt to read in a step that replies are waiting for."""
        # Where a step is slow whatever its size, as with weights on disk, small chunks would only add steps.
        tokens = self.tokens_within(max(_PAUSE_SECONDS, 2 * (self.single or 0)))
        return max(_SMALLEST_CHUNK, tokens - tokens % _SMALLEST_CHUNK)

    def cheap_tokens(self) -> int:
        """How many more tokens a step can take in the time of a single one."""
        if not (self.single and self._seconds_a_token):
            return _SMALLEST_CHUNK // 2
        return max(1, int(self.single / self._seconds_a_token))

    def short_step(self) -> int:
        """How many tokens take about as long as four single steps."""
        return max(_SMALLEST_CHUNK, 4 * self.cheap_tokens())
