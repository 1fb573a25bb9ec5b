"""Chooses how much of a long prompt to read in a step, by taking steps of each size in turn and timing them."""

import statistics

import numpy as np

from loadstone.engine.tuning.measured import Measured

_SAMPLES = 4  # of each size


class StepSize:
    """The prompts that it tries them on have to be read anyway, so trying costs next to nothing."""

    def __init__(self, smallest: int, largest: int, measured: Measured) -> None:
        sizes = [smallest << doubled for doubled in range((largest // smallest).bit_length())]
        self._measured, self._smallest = measured, smallest
        self._samples: dict[int, list[tuple[float, float]]] = {size: [] for size in sizes}  # position, and seconds
        self._best = known if (known := measured.get("step_tokens", int)) in sizes else None

    def choose(self, unread: int, most: int) -> int:
        if self._best:
            return max(self._smallest, min(self._best, most))
        possible = (size for size in self._samples if size <= min(unread, most))
        return min(possible, key=lambda size: (len(self._samples[size]), -size), default=self._smallest)

    def record(self, tokens: int, position: int, seconds: float) -> None:
        if self._best or tokens not in self._samples:
            return
        self._samples[tokens].append((position + tokens / 2, seconds / tokens))
        del self._samples[tokens][: -2 * _SAMPLES]
        if all(len(samples) >= _SAMPLES for samples in self._samples.values()):
            self._best = self._fastest()
            self._measured.set("step_tokens", self._best)

    def _fastest(self) -> int:
        """A token costs more the further in it is, whatever the step. That part is taken out first."""
        centred = np.concatenate([np.subtract(own, np.mean(own, axis=0)) for own in self._samples.values()])
        positions, seconds = centred.T
        slope = max(0.0, positions @ seconds) / max(1.0, positions @ positions)
        return min(self._samples, key=lambda size: statistics.median(s - slope * at for at, s in self._samples[size]))
