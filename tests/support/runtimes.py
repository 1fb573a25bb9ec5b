"""A runtime in the test's own process, opened as a loader plans it."""

from itertools import pairwise

import numpy as np
import torch

from loadstone.engine.runtime import Span
from loadstone.runtimes.opening import open_runtime
from tests.support.planning import plan


def opened(shared, name, loader="fp32", **options):
    route = plan(shared, name, loader, options={"device": "cpu", "threads": 1} | options)
    if route.scratch:
        route.scratch.mkdir(parents=True)
    return open_runtime(route.runtime_config, lambda *_: None)[0]


def scores(runtime, tokens, sequence=0, start=0):
    """Of each token after the first. The last few are read one at a time, from the cache."""
    cuts = [start, *range(len(tokens) - 3, len(tokens) + 1)]
    spans = [Span(sequence, a, tokens[a:b], b - a) for a, b in pairwise(cuts)]
    logits = torch.tensor(np.concatenate([runtime.run([span])[0] for span in spans]))
    return logits[:-1].log_softmax(-1)[range(len(logits) - 1), tokens[start + 1 :]].tolist()
