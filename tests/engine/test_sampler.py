"""The sampler, against transformers' logits processors."""

import ctypes
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from numpy.random import default_rng

from loadstone.engine.sampler import Sampler
from loadstone.engine.sampling import Sampling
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


@pytest.fixture(scope="module")
def ggml(zoo):
    """llama.cpp's own samplers, with the tiny Llama's vocabulary."""
    llama = pytest.importorskip("llama_cpp")
    model = llama.Llama(str(zoo / "llama.gguf"), vocab_only=True, verbose=False)

    def apply(sampler, logits):
        """The chance of each token after that sampler, and the one that it drew."""
        data = (llama.llama_token_data * len(logits))(*((token, logit, 0) for token, logit in enumerate(logits)))
        array = llama.llama_token_data_array(data, len(logits), -1, False)
        llama.llama_sampler_apply(sampler, ctypes.byref(array))
        scores = np.full(len(logits), -np.inf)
        for at in range(array.size):
            scores[array.data[at].id] = array.data[at].logit
        return torch.tensor(scores).softmax(-1).numpy(), array.data[max(0, array.selected)].id

    return SimpleNamespace(llama=llama, model=model, apply=apply, piece=lambda token: model.detokenize([token]))


@given(st.lists(st.sampled_from(["a", "b", "c", "a b", ":", "\n"]), max_size=40), st.integers(1, 3))
def test_dry_penalizes_as_llama_cpp_does(ggml, words, allowed):
    prompt, logits = ggml.model.tokenize("".join(words).encode(), add_bos=False), np.zeros(512, np.float32)
    breakers = (ctypes.c_char_p * 2)(b":", b"\n")
    theirs = ggml.llama.llama_sampler_init_dry(ggml.model._model.vocab, 0.8, 1.2, allowed, 512, breakers, 2)
    settings = Sampling(dry_multiplier=0.8, dry_base=1.2, dry_allowed_length=allowed, dry_sequence_breakers=(":", "\n"))
    ours = Sampler(settings, prompt[:5], ggml.piece)
    for at, token in enumerate(prompt):
        ggml.llama.llama_sampler_accept(theirs, token)
        if at >= 5:
            ours.accept(token, 1)
    assert chances(ours, logits) == pytest.approx(ggml.apply(theirs, logits)[0], abs=1e-6)


def test_a_breaker_of_several_tokens_ends_a_match():
    def penalty(breakers):
        settings = Sampling(dry_multiplier=1, dry_base=2, dry_allowed_length=1, dry_sequence_breakers=breakers)
        found = chances(Sampler(settings, [*b"xabcdyxabcd"], lambda token: bytes([token])), np.zeros(128, np.float32))
        return np.log(found[0] / found[ord("y")])

    assert (penalty(()), penalty(("ab",))) == pytest.approx((2**4, 2**1))


@given(st.sampled_from([0.01, 0.1, 0.3]), st.integers(0, 1000))
def test_xtc_removes_what_llama_cpp_does(ggml, threshold, seed):
    logits = np.random.default_rng(seed).normal(0, 3, 200).astype(np.float32)
    theirs = ggml.llama.llama_sampler_init_xtc(1, threshold, 1, 0)
    ours = Sampler(Sampling(xtc_probability=1, xtc_threshold=threshold), [])
    assert chances(ours, logits) == pytest.approx(ggml.apply(theirs, logits)[0], abs=1e-5)


def test_xtc_acts_with_its_probability_and_never_removes_the_end():
    logits, settings = np.log([0.6, 0.4], dtype=np.float32), Sampling(xtc_probability=0.25, seed=0)
    sampler, ending = Sampler(settings, []), Sampler(settings, [], end_tokens={0})
    assert np.mean([chances(sampler, logits)[0] == 0 for _ in range(2000)]) == pytest.approx(0.25, abs=0.03)
    assert all(chances(ending, logits)[0] > 0.5 for _ in range(50))


@pytest.mark.parametrize("mode", [1, 2])
def test_mirostat_follows_llama_cpp_step_by_step(ggml, mode):
    make = (partial(ggml.llama.llama_sampler_init_mirostat, 3000), ggml.llama.llama_sampler_init_mirostat_v2)[mode - 1]
    theirs = make(0, 3, 0.2, *[100] * (mode == 1))
    ours, random, sizes = (
        Sampler(Sampling(mirostat_mode=mode, mirostat_tau=3, mirostat_eta=0.2), []),
        default_rng(0),
        [],
    )
    for _ in range(40):
        logits = random.permutation(-random.uniform(1.05, 1.6) * np.log(np.arange(1, 3001))).astype(np.float32)
        (wanted, token), found = ggml.apply(theirs, logits), chances(ours, logits)
        assert np.abs(found - wanted).sum() < 1e-3
        ours.accept(token, found[token])
        sizes.append(np.count_nonzero(found))
    assert len(set(sizes)) > 3


@pytest.mark.parametrize("written", ['"\\n", ":"', '["\\n", ":"]', ["\n", ":"], '"\n",":",'])
def test_breakers_are_read_as_other_apps_write_them(written):
    assert Sampling.of({"dry_sequence_breakers": written}).dry_sequence_breakers == ("\n", ":")


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_scores_that_are_not_numbers_name_the_cure(bad):
    with pytest.raises(LoadstoneError, match="bf16 or fp32"):
        Sampler(Sampling(), []).sample(np.array([0, bad], np.float32))


@pytest.mark.parametrize("settings", [{"temperature": -1}, {"top_p": 1.5}, {"min_p": float("nan")}])
def test_a_value_out_of_range_is_named(settings):
    with pytest.raises(LoadstoneError, match=f"{next(iter(settings))} must be from"):
        Sampling(**settings)
