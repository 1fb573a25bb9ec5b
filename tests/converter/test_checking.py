"""A conversion that differs from transformers is never used."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from loadstone.converter import cut
from loadstone.converter.job import ConverterJob
from loadstone.errors import LoadError
from loadstone.formats.gguf_types import Storage
from tests.support import models
from tests.support.data import TOKENS, copy_model, mean_difference
from tests.support.families import random_family
from tests.support.ggml import ggml_logprobs
from tests.support.planning import plan, prepare


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("olmo2", {"hidden_act": "gelu"}),  # llama.cpp always takes SiLU
        ("qwen3_moe", {"norm_topk_prob": False}),  # and always normalizes
        ("mixtral", {"sliding_window": 1024}),  # and has no window, which would show only in a long text
    ],
)
def test_a_setting_that_llama_cpp_ignores_sends_it_to_torch_and_is_remembered(shared, tmp_path, family, settings):
    random_family(tmp_path / "models" / "m", family, **settings)
    assert plan(shared, "m").runtime == "ggml"
    route = prepare(shared, "m")
    assert route.runtime == "torch"
    assert "llama.cpp differs from transformers by" in route.reason
    assert plan(shared, "m").reason == route.reason
    with pytest.raises(LoadError, match="differs from transformers"):
        plan(shared, "m", "llama.cpp")
    assert [path.suffix for path in (shared.settings.cache_dir / "repacked").iterdir()] == [".refused"]


def test_a_converter_that_fails_sends_it_to_torch(shared, tmp_path, families):
    weights = copy_model(tmp_path / "models" / "m", families["olmo3"]) / "model.safetensors"
    save_file(load_file(weights) | {"model.layers.0.novelty.weight": torch.ones(2, 2)}, weights)
    route = prepare(shared, "m")
    assert (route.runtime, "model.layers.0.novelty.weight" in route.reason) == ("torch", True)


def test_another_family_is_checked_on_a_cut_and_converted_whole(shared, tmp_path):
    latent = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
    experts = {
        "n_routed_experts": 16,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "n_group": 2,
        "topk_group": 1,
    }
    wide = {"vocab_size": 5000, "intermediate_size": 2304, "num_key_value_heads": 4, "first_k_dense_replace": 1}
    folder = random_family(tmp_path / "models" / "m", "deepseek_v3", num_hidden_layers=2, **latent, **experts, **wide)
    route = prepare(shared, "m", "llama.cpp")
    assert mean_difference(ggml_logprobs(route, TOKENS), models.transformers_logprobs(folder, TOKENS)) < 0.005


def test_a_large_model_is_cut_to_one_layer_of_each_kind(shared, tmp_path, monkeypatch):
    layer_types = ["sliding_attention"] * 4 + ["full_attention"]
    settings = {"num_hidden_layers": 10, "layer_types": layer_types * 2, "num_kv_shared_layers": 3}
    random_family(tmp_path / "models" / "m", "gemma4_text", **settings)
    job = ConverterJob.of(shared.catalog.get("m").checkpoint, Storage())
    shapes = job.checkpoint.shapes
    monkeypatch.setattr(cut, "_SMALL_MODEL", 0)
    monkeypatch.setattr(cut, "evaluate", lambda tensor: tensor)
    config, kept = cut.cut_down(job.config, {name: lambda name=name: torch.empty(shapes[name]) for name in job.names})
    assert (config.layer_types, config.num_kv_shared_layers) == (layer_types, 0)
    with torch.device("meta"):
        wanted = cut.model_class(config)(config).state_dict()
    assert {name: one.shape for name, one in kept.items()} == {
        name: one.shape for name, one in wanted.items() if name != "lm_head.weight"
    }
