"""What it costs to check drafts, beside a plain step of the same replies, and so how much is worth drafting."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import accumulate

# Until it has been measured: what it takes, in single steps, to have more than one token, and then for each of them.
_ON_CPU, _ON_GPU = (0.5, 0.3), (0.05, 0.04)
_TILE = 4  # CPU kernels multiply so many tokens at a time
LONGEST_DRAFT = 63
_FIRST_DOUBLINGS = 3  # a larger check is tried only once that of half its size has paid
# A cost moves only when it is this far out. Drafts are then the same from run to run, and so is the rounding.
_TOLERANCE = 1.2
# A size that seemed too dear is never taken, so only forgetting gives it another chance. Each time, that takes longer.
_FIRST_MEMORY, _LONGEST_MEMORY = 48, 2048  # steps


class CheckCosts:
    """For one number of replies. Costs are in plain steps, and kept for each doubling of a step's size."""

    def __init__(self, replies: int, *, on_cpu: bool) -> None:
        self._replies, self._assumed = replies, _ON_CPU if on_cpu else _ON_GPU
        self._plain: deque[float] = deque(maxlen=9)
        self._samples: dict[int, deque[float]] = {}
        self._each: dict[int, float] = {}  # the cost of each drafted token
        self._steps = 0
        self._last_timed: dict[int, int] = {}
        self._memory = defaultdict[int, int](lambda: _FIRST_MEMORY)

    @property
    def plain_seconds(self) -> float | None:
        return statistics.median(self._plain) if self._plain else None

    def record(self, drafted: int, seconds: float) -> None:
        self._steps += 1
        for stale in [one for one in self._each if self._steps - self._last_timed[one] > self._memory[one]]:
            self._forget_if_dear(stale)
        if not drafted:
            self._plain.append(seconds)
        elif plain := self.plain_seconds:
            samples = self._samples.setdefault(doublings := self._doublings(drafted), deque(maxlen=7))
            samples.append(max(0.0, seconds / plain - 1) / drafted)
            each, self._last_timed[doublings] = statistics.median_low(samples), self._steps
            if len(samples) > 1 and not 1 / _TOLERANCE < (1 + each * drafted) / self.cost(drafted) < _TOLERANCE:
                self._each[doublings] = each

    def cost(self, drafted: int) -> float:
        doublings = self._doublings(drafted)
        nearest = min(self._each, key=lambda known: (abs(known - doublings), -known), default=None)
        if nearest == doublings:
            return 1 + drafted * self._each[doublings]
        assumed = self._assumed_steps(self._replies + drafted) / self._assumed_steps(self._replies)
        if nearest is None:
            return assumed
        # One slow moment must not rule out every size, so it takes two that were dear.
        return min(1 + drafted * self._each[nearest], math.inf if len(self._each) > 1 else assumed)

    def best(
        self, chances: Sequence[float], *, drafting: float = 0.0, rereads: bool = False, dearest: float = math.inf
    ) -> tuple[int, float]:
        """How many of some tokens to draft, and how many times faster than plain steps that should be.

        `chances` are those of each being accepted, highest first. `drafting` is what each costs to make. With
        `rereads`, a draft that breaks off is taken back whole, and its good part is read again.
        """
        best, sums = (0, 1.0), [*accumulate(chances)]
        paying = (known for known, own in self._samples.items() if len(own) > 1 and min(own) < 1)
        boldest = max([_FIRST_DOUBLINGS, *(1 + known for known in paying)])
        for count, expected in enumerate(sums, 1):
            if (tokens := count + self._replies) != 2 and tokens % _TILE:
                continue
            if (cost := self.cost(count) + count * drafting) > dearest or self._doublings(count) > boldest:
                break
            if rereads:
                last = chances[count - 1]
                cost += (1 - last + expected - count * last) * (self.cost(count) - 1) / count
            best = max(best, (count, (1 + expected / self._replies) / cost), key=lambda pair: pair[1])
        return best

    def _forget_if_dear(self, doublings: int) -> None:
        drafted = max(1, self._replies * (2**doublings - 1))
        self._last_timed[doublings] = self._steps
        if self.cost(drafted) > self._assumed_steps(self._replies + drafted) / self._assumed_steps(self._replies):
            del self._each[doublings], self._samples[doublings]
            self._memory[doublings] = min(8 * self._memory[doublings], _LONGEST_MEMORY)

    def _assumed_steps(self, tokens: int) -> float:
        batching, each = self._assumed
        return 1 + batching + each * (tokens - 1) if tokens > 1 else 1

    def _doublings(self, drafted: int) -> int:
        return round(math.log2(1 + drafted / self._replies))
