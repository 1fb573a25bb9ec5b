"""Float folders as GGUF: the same model, or torch and the reason why."""

import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from loadstone.catalog.hardware import Hardware
from loadstone.errors import LoadError
from loadstone.settings import Limits
from loadstone.units import GIB
from tests.support import models
from tests.support.client import prompt_logprobs
from tests.support.data import copy_model, edit_json, mean_difference
from tests.support.planning import plan

TOKENS = np.random.default_rng(0).integers(3, 512, 200).tolist()
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0,
               "high_freq_factor": 4.0, "original_max_position_embeddings": 64}  # fmt: skip
MAPPED = {
    "tied-bf16": ("llama", {"tie_word_embeddings": True, "dtype": "bfloat16"}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "wide-heads": ("llama", {"head_dim": 64, "num_key_value_heads": 1}),
    "linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1000.0}}),
    "llama3-rope": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "mistral": ("mistral", {"sliding_window": None}),
}


@pytest.mark.parametrize("name", MAPPED)
def test_a_repacked_model_computes_what_transformers_does(server, name):
    folder = models.random_model(server.models / name, MAPPED[name][0], **MAPPED[name][1])
    info = server.load(name)
    assert info["runtime"] == "ggml", info["reason"]
    assert mean_difference(prompt_logprobs(server, TOKENS), models.transformers_logprobs(folder, TOKENS)) < 0.015


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"a_new_trick": 1}, "a_new_trick"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic rope"),
        ({"model_type": "olmo"}, "olmo architecture"),
    ],
)
def test_what_the_mapping_does_not_know_goes_to_torch(shared, tmp_path, config, words):
    copy_model(tmp_path / "models" / "m", **config)
    route = plan(shared, "m")
    assert route.runtime == "torch"
    assert words in route.reason
    with pytest.raises(LoadError, match=words):
        plan(shared, "m", "llama.cpp")


def test_without_llama_cpp_it_uses_torch_and_says_why(shared):
    route = plan(shared, "llama-fp16", unavailable={"ggml": "It is still installing."})
    assert (route.runtime, route.reason.endswith("It is still installing.")) == ("torch", True)


def test_without_the_disk_space_it_uses_torch_and_says_why(shared, monkeypatch, tmp_path):
    full = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    route = plan(shared, "llama-fp16")
    assert route.runtime == "torch"
    assert "of disk space" in route.reason


def test_the_cache_follows_the_source_which_is_never_touched(shared, tmp_path):
    folder = copy_model(tmp_path / "models" / "m")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    first = plan(shared, "m").recipe.path
    written = first.stat().st_ino
    assert plan(shared, "m").recipe.path.stat().st_ino == written
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    edit_json(folder / "config.json", rope_theta=5.0)
    assert plan(shared, "m").recipe.path != first


def test_the_cache_drops_what_was_used_longest_ago(shared, tmp_path):
    settings = replace(shared.settings, limits=Limits(repack_cache_bytes=2_000_000))  # two fit
    for name in "abc":
        copy_model(tmp_path / "models" / name)
    paths = {name: plan(shared, name, settings=settings).recipe.path for name in "abac"}
    assert set(paths["a"].parent.iterdir()) == {paths["a"], paths["c"]}


@pytest.mark.parametrize(
    ("peak", "fast_bf16", "kind"), [(1.0, False, "F16"), (1e6, False, "BF16"), (1.0, True, "BF16")]
)
def test_bfloat16_goes_to_the_faster_type_that_holds_it(shared, tmp_path, peak, fast_bf16, kind):
    weights = copy_model(tmp_path / "models" / "m") / "model.safetensors"
    state = {name: tensor.to(torch.bfloat16) for name, tensor in load_file(weights).items()}
    state["lm_head.weight"][0, 0] = peak
    save_file(state, weights)
    route = plan(shared, "m", hardware=Hardware(2, 8 * GIB, 8 * GIB, fast_bf16=fast_bf16))
    head = next(tensor for tensor in gguf.GGUFReader(route.recipe.path).tensors if tensor.name == "output.weight")
    assert head.tensor_type.name == kind
    assert gguf.dequantize(head.data, head.tensor_type) == pytest.approx(state["lm_head.weight"].float(), abs=3e-8)
