"""RoPE scaling on both runtimes, beside transformers given the same scaling in its config."""

import json
import random

import numpy as np
import pytest

from loadstone.errors import LoadError
from loadstone.runtimes.opening import open_runtime
from loadstone.tasks import Task
from tests.support import models
from tests.support.data import edit_json
from tests.support.planning import plan
from tests.support.runtimes import scores

TOKENS = random.Random(0).choices(range(3, 512), k=100)  # more than the models are made for
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 16, "num_hidden_layers": 6}


def made(shared, kind, **settings):
    return models.random_model(shared.settings.model_dirs[0] / kind, kind, max_position_embeddings=64, **settings)


@pytest.mark.parametrize(
    ("kind", "settings", "options", "scaled"),
    [
        ("llama", {}, {"rope_scaling": "yarn", "context_length": 256}, YARN),
        ("llama", {}, {"rope_scaling": "linear", "rope_scale": 2.5}, {"rope_type": "linear", "factor": 2.5}),
        ("qwen3", {"head_dim": 32}, {"rope_scaling": "yarn", "rope_scale": 4, "yarn_orig_ctx": 48},
         YARN | {"original_max_position_embeddings": 48}),
        ("gemma3_text", GEMMA, {"rope_scaling": "yarn", "rope_scale": 4}, YARN),
    ],
)  # fmt: skip
def test_both_runtimes_scale_as_transformers_does(shared, kind, settings, options, scaled):
    folder = made(shared, kind, **settings)
    found = {}
    for loader in ("fp32", "llama.cpp"):
        route = shared.models.prepare(kind, loader, options | {"device": "cpu", "threads": 1}, Task("Loading"))
        assert route.memory.context_length == scaled["factor"] * options.get("yarn_orig_ctx", 64)
        found[loader] = scores(open_runtime(route.runtime_config, lambda *_: None)[0], TOKENS)
    unscaled = models.transformers_logprobs(folder, TOKENS)
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    rope.get("full_attention", rope).update(scaled)
    edit_json(folder / "config.json", rope_parameters=rope, max_position_embeddings=route.memory.context_length)
    expected = models.transformers_logprobs(folder, TOKENS)
    assert np.abs(np.subtract(unscaled, expected)).max() > 0.1
    assert found == {"fp32": pytest.approx(expected, abs=1e-3), "llama.cpp": pytest.approx(expected, abs=0.015)}


@pytest.mark.parametrize(
    ("kind", "settings", "options", "words"),
    [
        ("llama", {}, {"context_length": 128}, "made for at most 64 tokens.*set rope_scaling"),
        ("llama", {}, {"rope_scale": 2}, "rope_scale is set, and rope_scaling is off"),
        (
            "llama",
            {},
            {"rope_scaling": "yarn", "rope_scale": 2, "context_length": 129},
            "at most 128.*raise rope_scale",
        ),
        ("llama", {"rope_parameters": YARN | {"rope_theta": 1e4}}, {"rope_scaling": "linear"}, "already"),
        ("gpt2", {}, {"rope_scaling": "yarn"}, "no rotary position embeddings"),
        ("cohere2", {}, {"rope_scaling": "yarn"}, "sliding windows"),
    ],
)
def test_what_cannot_be_scaled_is_refused(shared, kind, settings, options, words):
    made(shared, kind, **settings)
    with pytest.raises(LoadError, match=words):
        plan(shared, kind, "fp32", options=options)
