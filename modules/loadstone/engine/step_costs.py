"""What steps of different sizes cost with this model on this machine, learnt from the steps that are taken."""

import statistics
from collections import deque
from collections.abc import Callable

# A check's size in tokens, and its cost in single steps until it has been measured. CPU kernels work in tiles of 4.
_ON_CPU, _ON_GPU = {4: 2.4, 8: 3.6, 16: 6.2}, {4: 1.2, 8: 1.3, 16: 1.6}
# A cost moves only when it is this far out. Drafts are then the same from run to run, and so is the rounding.
_TOLERANCE = 1.35
_STEPS_TO_FORGET = 2048  # a size that seemed too dear is never taken, so only forgetting gives it another chance
_PAUSE_SECONDS = 0.25  # the most that a reply should wait for another request's prompt
_SMALLEST_CHUNK = 16


class StepCosts:
    def __init__(self, *, on_cpu: bool) -> None:
        self._assumed = _ON_CPU if on_cpu else _ON_GPU
        self._singles: deque[float] = deque(maxlen=9)
        self._seconds_a_token = 0.0
        self._checks, self._unchecked = dict(self._assumed), 0
        self._samples = {size: deque[float](maxlen=7) for size in self._checks}

    @property
    def single(self) -> float | None:
        """The seconds for one token."""
        return statistics.median(self._singles) if self._singles else None

    def record(self, tokens: int, seconds: float, *, check: bool) -> None:
        if tokens == 1:
            self._singles.append(seconds)
            self._unchecked += 1
            if self._unchecked > _STEPS_TO_FORGET:
                self._checks, self._unchecked = dict(self._assumed), 0
                for samples in self._samples.values():
                    samples.clear()
        elif check and tokens in self._checks and (single := self.single):
            self._unchecked = 0
            (samples := self._samples[tokens]).append(seconds / single)
            cost = statistics.median_low(samples)
            if len(samples) > 1 and not 1 / _TOLERANCE < cost / self._checks[tokens] < _TOLERANCE:
                self._checks[tokens] = cost
        elif not check and tokens >= _SMALLEST_CHUNK:
            self._seconds_a_token = seconds / tokens

    def best_draft(self, chance: Callable[[int], float], most: int, drafting: float = 0.0) -> tuple[int, float]:
        """How many tokens to draft, and how many times faster than single steps that should be.

        `chance(n)` is that of token n being right if those before it are. `drafting` is one token's cost, in steps.
        """
        best, expected, all_right = (0, 1.0), 1.0, 1.0
        for count in range(1, min(most, max(self._checks) - 1) + 1):
            all_right *= chance(count - 1)
            expected += all_right
            if count + 1 in self._checks:
                gain = expected / (self._checks[count + 1] + count * drafting)
                best = max(best, (count, gain), key=lambda pair: pair[1])
        return best

    def chunk_beside_replies(self) -> int:
        """How much of a prompt to read in a step that replies are waiting for."""
        if not self._seconds_a_token:
            return _SMALLEST_CHUNK
        # Where a step is slow whatever its size, as with weights on disk, small chunks would only add steps.
        tokens = int(max(_PAUSE_SECONDS, 2 * (self.single or 0)) / self._seconds_a_token)
        return max(_SMALLEST_CHUNK, tokens - tokens % _SMALLEST_CHUNK)

    def cheap_tokens(self) -> int:
        """How many more tokens a step can take in the time of a single one."""
        if not (self.single and self._seconds_a_token):
            return _SMALLEST_CHUNK // 2
        return max(1, int(self.single / self._seconds_a_token))

    def short_step(self) -> int:
        """How many tokens take about as long as four single steps."""
        return max(_SMALLEST_CHUNK, 4 * self.cheap_tokens())
