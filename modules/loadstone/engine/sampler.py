"""Chooses the next token. The steps and their order are transformers'; the vocabulary is never sorted."""

import secrets
from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from loadstone.engine.messages import Sampling
from loadstone.errors import WorkerError

Floats = NDArray[np.float32]
Indexes = NDArray[np.intp]

_SORTABLE = 512
_BUCKETS = 256


class Sampler:
    def __init__(self, settings: Sampling, prompt: Iterable[int]) -> None:
        self._settings = settings
        self.seed = secrets.randbelow(2**31) if settings.seed is None else settings.seed
        self._random = np.random.default_rng(self.seed % 2**64)
        self._seen = set(prompt)
        self._written: Counter[int] = Counter()

    def sample(self, logits: Floats) -> int:
        tokens, weights = self.candidates(logits)
        totals = np.cumsum(weights, dtype=np.float64)
        token = int(tokens[np.searchsorted(totals, self._random.random() * totals[-1], side="right")])
        self._seen.add(token)
        self._written[token] += 1
        return token

    def candidates(self, logits: Floats) -> tuple[Indexes, Floats]:
        """The tokens that may come next, with weights in proportion to their chances."""
        settings = self._settings
        scores = self._penalized(logits)
        best = int(scores.argmax())
        check_finite(scores[best])
        if settings.temperature < 1e-5 or settings.top_k == 1:
            return np.array([best]), np.ones(1, np.float32)
        peak = scores[best]
        if 0 < settings.top_k < len(scores):
            tokens = np.flatnonzero(scores >= np.partition(scores, -settings.top_k)[-settings.top_k])
            scores = scores[tokens]
        else:
            tokens = np.arange(len(scores))
        weights = np.exp((scores - peak) / np.float32(settings.temperature))  # the best token weighs 1
        if settings.top_p < 1:
            total = float(weights.sum())
            # Tokens under this weight cannot add up to the share that is dropped, so none of them is needed.
            likely = np.flatnonzero(weights >= min(1.0, (1 - settings.top_p) * total / len(weights)))
            kept = likely[_first_to_reach(-np.log(weights[likely]), weights[likely], settings.top_p * total)]
            tokens, weights = tokens[kept], weights[kept]
        if settings.min_p > 0:
            kept = np.flatnonzero(weights >= settings.min_p)
            tokens, weights = tokens[kept], weights[kept]
        if settings.typical_p < 1:
            possible = np.flatnonzero(weights > 1e-30)
            chances = weights[possible] / weights.sum()
            surprise = -np.log(chances)
            distance = np.abs(surprise - (chances * surprise).sum())
            kept = possible[_first_to_reach(distance, chances, settings.typical_p)]
            tokens, weights = tokens[kept], weights[kept]
        return tokens, weights

    def _penalized(self, logits: Floats) -> Floats:
        settings, scores = self._settings, logits.copy()
        for token, bias in settings.logit_bias:
            scores[token] += bias
        if settings.repetition_penalty != 1:
            seen = np.fromiter(self._seen, np.intp, len(self._seen))
            penalty = np.float32(settings.repetition_penalty)
            scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
        # As at OpenAI, these two count the reply alone.
        if self._written and (settings.presence_penalty or settings.frequency_penalty):
            counts = np.fromiter(self._written.values(), np.float32)
            scores[list(self._written)] -= settings.presence_penalty + settings.frequency_penalty * counts
        return scores


def check_finite(best_score: float) -> None:
    if not np.isfinite(best_score):
        raise WorkerError(
            "The model produced scores that are not numbers. Its values may overflow 16-bit floats: "
            "load it with the bf16 or fp32 loader. If that does not help, its weights are damaged."
        )


def log_softmax(logits: Floats) -> Floats:
    peak = logits.max()
    check_finite(peak)
    shifted = logits - peak
    result: Floats = shifted - np.log(np.exp(shifted).sum())
    return result


def highest(scores: Floats, count: int) -> Indexes:
    """The indexes of the `count` highest scores, best first."""
    count = min(count, len(scores))
    top = np.argpartition(scores, -count)[-count:] if count else np.empty(0, np.intp)
    return top[np.argsort(-scores[top], kind="stable")]


def _first_to_reach(ranks: Floats, weights: Floats, goal: float) -> Indexes:
    """The indexes, lowest rank first, that it takes for their weights to reach `goal`.

    A histogram finds the one bucket in which the goal is crossed. Only that bucket is sorted.
    """
    taken, open_ = np.empty(0, np.intp), np.arange(len(ranks))
    if len(ranks) > _SORTABLE and (spread := float(np.ptp(ranks))) > 1e-6:
        buckets = ((ranks - ranks.min()) * ((_BUCKETS - 1) / spread)).astype(np.intp)
        totals = np.cumsum(np.bincount(buckets, weights))
        crossing = min(int(np.searchsorted(totals, goal)), len(totals) - 1)
        goal -= totals[crossing - 1] if crossing else 0
        taken, open_ = np.flatnonzero(buckets < crossing), np.flatnonzero(buckets == crossing)
    ordered = open_[np.argsort(ranks[open_], kind="stable")]
    needed = int(np.searchsorted(np.cumsum(weights[ordered], dtype=np.float64), goal)) + 1
    return np.concatenate([taken, ordered[:needed]])
