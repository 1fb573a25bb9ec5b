"""The sampler, against transformers' logits processors."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from loadstone.engine.messages import Sampling
from loadstone.engine.sampler import Sampler
from loadstone.errors import LoadstoneError

PROMPT = [1, 2, 3, 5, 8]


def chances(sampler, logits):
    tokens, weights = sampler.candidates(logits)
    result = np.zeros(len(logits))
    result[tokens] = weights / weights.sum()
    return result


def transformers_chances(settings, logits):
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty),
        transformers.TemperatureLogitsWarper(settings.temperature),
        transformers.TopKLogitsWarper(settings.top_k or len(logits)),
        *([transformers.TopPLogitsWarper(settings.top_p)] if settings.top_p < 1 else []),
        transformers.MinPLogitsWarper(settings.min_p),
        *([transformers.TypicalLogitsWarper(settings.typical_p)] if settings.typical_p < 1 else []),
    ]
    scores = transformers.LogitsProcessorList(steps)(torch.tensor([PROMPT]), torch.tensor(logits[None]).double())
    return scores.softmax(-1)[0].numpy()


@given(
    st.builds(
        Sampling,
        temperature=st.sampled_from([0.1, 0.7, 1.0, 2.5]),
        top_k=st.sampled_from([0, 1, 5, 40, 900, 10**6]),
        top_p=st.sampled_from([1.0, 0.0, 0.3, 0.9, 0.99]),
        min_p=st.sampled_from([0.0, 0.02, 0.5]),
        typical_p=st.sampled_from([1.0, 0.2, 0.9]),
        repetition_penalty=st.sampled_from([1.0, 1.3, 0.8]),
    ),
    st.sampled_from([10, 600, 5000]),
    st.sampled_from([0.5, 3.0]),
    st.integers(0, 1000),
)
def test_any_settings_give_transformers_distribution(settings, size, spread, seed):
    logits = np.random.default_rng(seed).normal(0, spread, size).astype(np.float32)
    difference = chances(Sampler(settings, PROMPT), logits) - transformers_chances(settings, logits)
    assert np.abs(difference).sum() < 1e-3


def test_draws_follow_the_distribution():
    wanted = np.array([0.5, 0.3, 0.15, 0.05], np.float32)
    sampler = Sampler(Sampling(seed=1), [])
    counts = np.bincount([sampler.sample(np.log(wanted)) for _ in range(8000)])
    assert counts / 8000 == pytest.approx(wanted, abs=0.015)


@given(st.sampled_from([1024, 1025, 150_000]), st.sampled_from([0.5, 40.0]), st.integers(0, 1000))
def test_a_draw_from_a_large_vocabulary_is_that_of_a_plain_running_sum(size, spread, seed):
    logits = np.random.default_rng(seed).normal(0, spread, size).astype(np.float32)
    totals = np.cumsum(torch.tensor(logits).double().softmax(-1).numpy())
    token, chance = Sampler(Sampling(seed=seed), []).sample(logits), np.random.default_rng(seed).random()
    assert (totals[token - 1] if token else 0) - 1e-6 <= chance <= totals[token] + 1e-6


def test_presence_and_frequency_count_the_reply_as_openai_does():
    sampler = Sampler(Sampling(presence_penalty=0.5, frequency_penalty=0.25, logit_bias=((3, 1.0),)), [2])
    for token in (0, 0, 1):
        assert sampler.sample(np.eye(4, dtype=np.float32)[token] * 200) == token
    wanted = np.exp([-0.5 - 2 * 0.25, -0.5 - 0.25, 0, 1])
    assert chances(sampler, np.zeros(4, np.float32)) == pytest.approx(wanted / wanted.sum())


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_scores_that_are_not_numbers_name_the_cure(bad):
    with pytest.raises(LoadstoneError, match="bf16 or fp32"):
        Sampler(Sampling(), []).sample(np.array([0, bad], np.float32))


@pytest.mark.parametrize("settings", [{"temperature": -1}, {"top_p": 1.5}, {"min_p": float("nan")}])
def test_a_value_out_of_range_is_named(settings):
    with pytest.raises(LoadstoneError, match=f"{next(iter(settings))} must be from"):
        Sampling(**settings)
