"""A step that wants more logits than llama.cpp has room for."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from loadstone.engine.runtime import Span
from loadstone.runtimes.configs import GGML_OUTPUTS, LlamaCppConfig
from loadstone.runtimes.llama_cpp.outputs import batches_within
from loadstone.runtimes.opening import open_runtime
from tests.support import models
from tests.support.data import TINY_LLAMA


def tokens_of(spans, sequence):
    """Each with its position, and whether its logits are wanted."""
    own = [span for span in spans if span.sequence == sequence]
    return [
        (s.position + at, token, at >= len(s.content) - s.logits) for s in own for at, token in enumerate(s.content)
    ]


@given(st.lists(st.tuples(st.integers(1, 12), st.integers(0, 12)), max_size=5), st.integers(1, 6))
def test_the_batches_hold_every_token_once_and_in_order(sizes, most):
    spans = [Span(number, 7, range(length), min(length, logits)) for number, (length, logits) in enumerate(sizes)]
    batches = batches_within(spans, most)
    assert all(sum(span.logits for span in batch) <= most for batch in batches)
    assert all(len({span.sequence for span in batch if span.content}) == len(batch) for batch in batches)
    pieces = [span for batch in batches for span in batch]
    assert all(tokens_of(pieces, number) == tokens_of(spans, number) for number in range(len(spans)))


def test_a_gpus_long_step_is_scored_as_transformers_scores_it(tmp_path):
    """With gpu_layers set, a CPU takes a GPU's steps."""
    models.write_gguf(tmp_path / "llama.gguf")
    config = LlamaCppConfig(tmp_path / "llama.gguf", None, 1024, 1, gpu_layers=-1, device="GPU", copy_weights=False)
    texts = np.random.default_rng(0).integers(3, 512, (2, GGML_OUTPUTS + 50)).tolist()
    runtime = open_runtime(config, lambda *_: None)[0]
    steps = runtime.run([Span(number, 0, text, len(text)) for number, text in enumerate(texts)])
    for text, logits in zip(texts, steps, strict=True):
        found = (logits - np.logaddexp.reduce(logits, -1, keepdims=True))[range(len(text) - 1), text[1:]]
        np.testing.assert_allclose(found, models.transformers_logprobs(TINY_LLAMA, text), atol=0.02)
