"""The sampler by itself."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.engine.files import Subject
from benchmarks.engine.timing import by_turns, judge
from loadstone.engine.sampler import Sampler
from loadstone.engine.sampling import Sampling

VOCABULARY = 151_936  # Qwen's
SETTINGS = {
    "greedy": Sampling(temperature=0),
    "temperature alone": Sampling(),
    "min_p": Sampling(temperature=0.7, min_p=0.05),
    "top_k, top_p and a penalty": Sampling(temperature=0.7, top_k=20, top_p=0.8, repetition_penalty=1.05),
    "top_p": Sampling(top_p=0.9),
}


def sampler(subject: Subject) -> int:
    """A token from 151,936 logits, against sorting them."""
    if not subject.writes_sense:  # once is enough
        return 0
    random = np.random.default_rng(0)
    # Zipf's law, which a language model's next token roughly follows.
    rows = [random.permutation(-1.5 * np.log(np.arange(1, VOCABULARY + 1, dtype=np.float32))) for _ in range(20)]

    def milliseconds(work: Callable[..., object]) -> float:
        started = time.perf_counter()
        for row in rows:
            work(row)
        return (time.perf_counter() - started) / len(rows) * 1000

    works: dict[str, Callable[..., object]] = {
        name: Sampler(settings, range(0, 4000, 2)).sample for name, settings in SETTINGS.items()
    }
    variants = {name: partial(milliseconds, work) for name, work in [*works.items(), ("a sort", np.argsort)]}
    figures = by_turns(variants, 7, "ms", 2)
    return judge(figures, max(SETTINGS, key=lambda name: sum(figures[name])), "a sort", most=0.25)
