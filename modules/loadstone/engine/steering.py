"""A control vector steers the whole of a step, so requests with different ones take turns."""

import math
from collections.abc import Mapping
from typing import cast

import numpy as np

from loadstone.engine.control_vector import ControlVector
from loadstone.engine.runtime import Runtime, Span, Steerable
from loadstone.engine.sequence import Sequence
from loadstone.errors import LoadstoneError

_TURN_SECONDS = 0.25  # after each change, llama.cpp plans its graph and its buffers anew


class Steering:
    """Which control vector a runtime has."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._digest = runtime, ""
        self._works: bool | None = None

    def use(self, vector: ControlVector | None) -> None:
        if (digest := vector.digest if vector else "") != self._digest:
            cast(Steerable, self._runtime).steer(vector.directions if vector else None)
            self._digest = digest

    def check(self, sequence: int) -> None:
        """Some of llama.cpp's architectures take one and never add it. The first call needs an empty sequence."""
        if self._works is None:
            assert self._runtime.facts.residual_shape
            layers, width = self._runtime.facts.residual_shape
            trial = ControlVector(np.random.default_rng(0).standard_normal((layers - 1, width), np.float32))
            self._works = not np.array_equal(self._logits(sequence, trial), self._logits(sequence, None))
        if not self._works:
            raise LoadstoneError(
                "A control vector changes nothing in this model on this loader. Use another loader, or leave it out."
            )

    def _logits(self, sequence: int, vector: ControlVector | None) -> np.ndarray:
        self.use(vector)
        (logits,) = self._runtime.run([Span(sequence, 0, [0], 1)])
        self._runtime.truncate(sequence, 0)
        return logits


class Turns:
    """People have the turn one after another, and give it to the request of theirs that has waited longest."""

    def __init__(self) -> None:
        self._digest, self._ends = "", -math.inf
        self._began: dict[str, int] = {}  # the number of each person's last turn
        self._count = 0

    def who_may_run(self, last_served: Mapping[Sequence, int], now: float) -> list[Sequence]:
        """Of those that are running, given the step in which each last was. They have the same control vector."""
        digests = {one.steering for one in last_served}
        if len(digests) == 1:
            (self._digest,) = digests
        elif digests and (now >= self._ends or self._digest not in digests):
            first = min(
                last_served,
                key=lambda one: (self._began.get(one.owner, 0), last_served[one], one.steering == self._digest),
            )
            self._count += 1
            self._digest, self._ends, self._began[first.owner] = first.steering, now + _TURN_SECONDS, self._count
        return [one for one in last_served if one.steering == self._digest]
