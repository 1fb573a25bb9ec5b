"""Chooses the next token. The steps are transformers', then llama.cpp's; the vocabulary is never sorted."""

import math
import secrets
from collections import Counter
from collections.abc import Callable, Collection
from functools import cache

import numpy as np
from numpy.typing import NDArray

from loadstone.engine.repetition import Repetition
from loadstone.engine.sampling import Sampling
from loadstone.errors import WorkerError

Floats = NDArray[np.float32]
Indexes = NDArray[np.intp]

_SORTABLE = 512
_BUCKETS = 256
_BLOCK, _STRIDE = 1024, 16
_ZIPF_SAMPLE = 100  # how many of the best tokens mirostat 1 estimates the distribution's slope from


class Sampler:
    def __init__(
        self,
        settings: Sampling,
        prompt: Collection[int],
        piece: Callable[[int], bytes] = lambda _: b"",
        end_tokens: Collection[int] = (),
    ) -> None:
        self._settings, self._piece, self._end_tokens = settings, piece, end_tokens
        self._is_greedy = settings.temperature < 1e-5 or settings.top_k == 1
        is_dry = settings.dry_multiplier and settings.dry_base >= 1
        self._repetition = Repetition(settings, prompt, piece) if is_dry else None
        self._most_surprise = 2 * settings.mirostat_tau  # mirostat's mu, in bits
        self.seed = secrets.randbelow(2**31) if settings.seed is None else settings.seed
        self._random = np.random.default_rng(self.seed % 2**64)
        self._seen = set(prompt)
        self._written: Counter[int] = Counter()

    def sample(self, logits: Floats) -> int:
        if self._is_greedy:  # the same as below, in far fewer calls
            token = int((scores := self._penalized(logits)).argmax())
            check_finite(scores[token])
            self.accept(token, 1)
            return token
        tokens, weights = self.candidates(logits)
        at = _draw(weights, self._random.random())
        self.accept(token := int(tokens[at]), float(weights[at] / weights.sum()) if self._settings.mirostat_mode else 1)
        return token

    def accept(self, token: int, chance: float) -> None:
        self._seen.add(token)
        self._written[token] += 1
        self._most_surprise -= self._settings.mirostat_eta * (-math.log2(chance) - self._settings.mirostat_tau)
        if self._repetition:
            self._repetition.add(token)

    def candidates(self, logits: Floats) -> tuple[Indexes, Floats]:
        """The tokens that may come next, with weights in proportion to their chances."""
        settings = self._settings
        scores = self._penalized(logits)
        best = int(scores.argmax())
        check_finite(scores[best])
        if self._is_greedy:
            return np.array([best]), np.ones(1, np.float32)
        peak = scores[best]
        if 0 < settings.top_k < len(scores):
            tokens = _top(scores, settings.top_k)
        elif settings.min_p > 0 and settings.top_p == 1:  # a little too many, which min_p's own step then drops
            tokens = np.flatnonzero(scores >= peak + settings.temperature * (math.log(settings.min_p) - 0.01))
        else:
            tokens = _every_token(len(scores))
        weights = (scores if len(tokens) == len(scores) else scores[tokens]) - peak
        weights /= np.float32(settings.temperature)
        np.exp(weights, out=weights)  # the best token weighs 1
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
        if settings.mirostat_mode:
            kept = self._unsurprising(weights, len(scores))
            tokens, weights = tokens[kept], weights[kept]
        if settings.xtc_probability and self._random.random() < settings.xtc_probability:
            kept = self._without_top_choices(tokens, weights)
            tokens, weights = tokens[kept], weights[kept]
        return tokens, weights

    def _unsurprising(self, weights: Floats, vocab_size: int) -> Indexes:
        """Mirostat, after Basu et al. (2021)."""
        most = min(max(self._most_surprise, -100), 100)
        if self._settings.mirostat_mode == 2:
            return np.flatnonzero(weights >= min(weights.max(), weights.sum() * 2.0**-most))
        best = weights[highest(weights, _ZIPF_SAMPLE)].astype(np.float64)
        if len(best := best[best > 0]) < 2:
            return _top(weights, 1)
        ranks = np.log1p(1 / np.arange(1, len(best)))
        slope = max(float(ranks @ np.log(best[:-1] / best[1:]) / (ranks @ ranks)), 1e-3)
        excess = slope - 1 or 1e-9
        log_count = (math.log(excess / (1 - vocab_size**-excess)) + most * math.log(2)) / slope
        return _top(weights, max(1, min(len(weights), int(math.exp(min(log_count, 30))))))

    def _without_top_choices(self, tokens: Indexes, weights: Floats) -> Indexes:
        """XTC keeps only the least likely of the tokens above its threshold."""
        above = np.flatnonzero(weights >= self._settings.xtc_threshold * weights.sum())
        above = above[weights[above] > 0]
        dropped = np.delete(above, weights[above].argmin()) if len(above) else above
        # Or else the reply would run on where it should have ended, as in text-generation-webui.
        if any(token in self._end_tokens or self._piece(token) == b"\n" for token in tokens[dropped].tolist()):
            dropped = dropped[:0]
        return np.delete(np.arange(len(tokens)), dropped)

    def _penalized(self, logits: Floats) -> Floats:
        settings = self._settings
        counts_the_reply = settings.presence_penalty or settings.frequency_penalty
        is_biased = settings.logit_bias or settings.ban_eos_token
        if not (is_biased or settings.repetition_penalty != 1 or counts_the_reply or self._repetition):
            return logits
        scores = logits.copy()
        if settings.ban_eos_token:
            scores[[token for token in self._end_tokens if 0 <= token < len(scores)]] = -np.inf
        for token, bias in settings.logit_bias:
            scores[token] += bias
        if settings.repetition_penalty != 1:
            seen = np.fromiter(self._seen, np.intp, len(self._seen))
            penalty = np.float32(settings.repetition_penalty)
            scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
        # As at OpenAI, these two count the reply alone.
        if self._written and counts_the_reply:
            counts = np.fromiter(self._written.values(), np.float32)
            scores[list(self._written)] -= settings.presence_penalty + settings.frequency_penalty * counts
        if self._repetition:
            self._repetition.penalize(scores)
        return scores


def check_finite(best_score: float) -> None:
    if not math.isfinite(best_score):
        raise WorkerError(
            "The model produced scores that are not numbers. Its values may overflow 16-bit floats: "
            "load it with the bf16 or fp32 loader. If that does not help, its weights are damaged."
        )


def highest(scores: Floats, count: int) -> Indexes:
    """The indexes of the `count` highest scores, best first."""
    top = _top(scores, min(count, len(scores))) if count else np.empty(0, np.intp)
    return top[np.argsort(-scores[top], kind="stable")[:count]]


def log_total(logits: Floats) -> float:
    """What to take from a logit to have its log-probability."""
    check_finite(peak := logits.max())
    shifted = logits - peak
    return float(peak) + math.log(np.exp(shifted, out=shifted).sum())


@cache
def _every_token(count: int) -> Indexes:
    return np.arange(count)


def _top(scores: Floats, count: int) -> Indexes:
    """The best `count`, and any that tie with the last of them."""
    # The best of a sample set a floor, which leaves few to look at.
    sample = scores[::_STRIDE] if len(scores) > 4 * _STRIDE * count else scores
    above = np.flatnonzero(scores >= np.partition(sample, -count)[-count])
    own = scores[above]
    best: Indexes = above[own >= np.partition(own, -count)[-count]]
    return best


def _draw(weights: Floats, chance: float) -> int:
    """The index at which the running sum passes that share of the whole. Blocks are summed first, which is faster."""
    start = 0
    if len(weights) > _BLOCK:
        sums = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
        block = _draw(sums, chance)
        before = sums[:block].sum(dtype=np.float64)
        chance = min(max((chance * sums.sum(dtype=np.float64) - before) / sums[block], 0.0), 1 - 1e-12)
        start, weights = block * _BLOCK, weights[block * _BLOCK : (block + 1) * _BLOCK]
    totals = np.cumsum(weights, dtype=np.float64)
    return start + int(np.searchsorted(totals, chance * totals[-1], side="right"))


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
