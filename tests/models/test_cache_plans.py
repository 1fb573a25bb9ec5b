"""Each layer's cache in a plan, beside what llama.cpp and transformers really keep."""

import copy
import json
import re
import shutil
from contextlib import closing
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone.models.catalog.config_cache import config_cache, converted_cache
from loadstone.models.catalog.gguf_cache import gguf_cache
from loadstone.tasks import Task
from loadstone.units import GIB, MIB
from tests.support.data import DATA
from tests.support.described import machine
from tests.support.described_gguf import (
    LOG_ROUNDING,
    allocated_cache,
    assert_cache_is_as_planned,
    llama_cpp_log,
    write_gemma4,
    write_gemma4_e2b,
    write_glm_flash,
    write_qwen35,
)
from tests.support.families import FAMILIES, random_family
from tests.support.planning import described_state, plan_on
from tests.support.warm_start import forking_children

LATENT = {"kv_lora_rank": 64, "q_lora_rank": 64, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 32,
          "num_key_value_heads": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64,
          "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0,
          "scoring_func": "sigmoid"}  # fmt: skip
SHARING = {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3,
           "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 512}  # fmt: skip
OTHERS = {"latent": ("deepseek_v3", LATENT), "sharing": ("gemma4_text", SHARING)}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with closing(described_state(tmp_path_factory.mktemp("caches"))) as state:
        models = state.settings.model_dirs[0]
        write_gemma4(models / "12B.gguf")
        write_gemma4_e2b(models / "E2B.gguf")
        write_glm_flash(models / "flash.gguf")
        write_qwen35(models / "9B.gguf")
        shutil.copy(DATA / "gguf" / "minicpm3.gguf", models)
        yield state


@pytest.fixture
def folder(name, shared, families):
    path = shared.settings.model_dirs[0] / name
    if not path.exists() and name in OTHERS:
        random_family(path, OTHERS[name][0], **OTHERS[name][1])
    elif not path.exists():
        shutil.copytree(families[name], path)
    return path


def cache_of(route):
    return sum(share.cache for share in route.memory.shares)


@pytest.mark.parametrize(
    ("name", "ram", "options"),
    [
        ("12B.gguf", 512, {"context_length": 8192}),
        ("12B.gguf", 16, {}),
        ("12B.gguf", 16, {"cache_type": "q8_0", "flash_attention": "off", "context_length": 5000}),
        ("E2B.gguf", 8, {}),
        ("flash.gguf", 32, {"cache_type": "q4_0", "speculation": "off"}),
        ("9B.gguf", 8, {}),
        ("9B.gguf", 64, {}),
        ("minicpm3.gguf", 8, {}),
    ],
)
def test_a_ggufs_planned_cache_is_what_llama_cpp_allocates(shared, name, ram, options):
    route = plan_on(shared, machine(ram), name, **options)
    assert cache_of(route) == pytest.approx(allocated_cache(route.runtime_config), rel=0.02, abs=LOG_ROUNDING)


def test_gemma_4_12b_fills_a_12_gb_card_with_its_layers_and_not_with_window_cache(shared):
    roomy = plan_on(shared, machine(64, 80), "12B.gguf", context_length=8192)
    assert (roomy.runtime_config.swa_full, round(cache_of(roomy) / GIB, 1)) == (True, 2.6)
    for options in ({"context_length": 8192}, {"context_length": 32768}, {}):
        config = plan_on(shared, machine(32, 12), "12B.gguf", **options).runtime_config
        assert (config.gpu_layers, config.context_length) == (-1, options.get("context_length", 32768))
    assert not config.swa_full  # that would be 10 GiB
    assert allocated_cache(config) < 2.6 * GIB


@pytest.mark.parametrize("name", ["12B.gguf", "E2B.gguf", "9B.gguf", "flash.gguf"])
def test_a_gpus_working_memory_covers_llama_cpps_graph(shared, name):
    """With no GPU here, llama.cpp lays the same graph out for the CPU."""
    route = plan_on(shared, machine(32, 24), name)
    graph = sum(map(float, re.findall(r"compute buffer size = +([\d.]+)", llama_cpp_log(route.runtime_config)))) * MIB
    assert 0.5 < graph / route.memory.at(0).working < 1.1


def test_state_checkpoints_count_in_ram(shared):
    window = 40 * 1024 * 2 * 8 * 256 * 2  # layers, tokens, keys and values, heads, their size, bytes
    ram = plan_on(shared, machine(32, 12), "12B.gguf").memory.at("cpu")
    assert (ram.checkpoints, ram.total) == (4 * window, ram.weights + ram.working + 4 * window)
    assert plan_on(shared, machine(32, 24), "flash.gguf").memory.at("cpu").checkpoints == 0


def test_per_layer_embeddings_stay_in_ram_and_drafting_blocks_on_disk(shared):
    memory, table = plan_on(shared, machine(16, 4), "E2B.gguf").memory, 262144 * 18 // 32
    assert (memory.at("cpu").weights, memory.at(0).holds) == (table * (1536 + 35 * 256), "layers 1 to 35, head")
    sizes = shared.catalog.get("flash.gguf").gguf_sizes
    loaded = sum(size for name, size in sizes.items() if not name.startswith("blk.47."))
    route = plan_on(shared, machine(32, 24), "flash.gguf", speculation="off")
    assert (sum(share.weights for share in route.memory.shares), route.memory.at(0).holds) == (
        loaded,
        "layers 1 to 47, head",
    )


def test_a_multi_token_head_is_planned_for_unless_it_would_push_weights_off_the_gpu(shared):
    whole, (roomy, tight) = (
        sum(shared.catalog.get("flash.gguf").gguf_sizes.values()),
        (plan_on(shared, machine(32, gpu), "flash.gguf", cpu_moe="off") for gpu in (24, 12)),
    )
    assert (roomy.runtime_config.head, roomy.runtime_config.gpu_layers, tight.runtime_config.head) == (True, -1, False)
    assert sum(share.weights for share in roomy.memory.shares) == pytest.approx(whole, rel=0.005)
    assert "head is left out" in " ".join(tight.notes)


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_a_folders_planned_cache_is_what_llama_cpp_allocates(shared, folder, name):
    """tests/converter/test_families.py checks this for each family, as it converts them."""
    before = plan_on(shared, machine(64, 24), name, context_length=2048)
    with forking_children():
        converted = shared.models.prepare(name, "llama.cpp", {}, Task("Converting")).runtime_config
    config = replace(before.runtime_config, path=converted.path)
    assert cache_of(before) == pytest.approx(allocated_cache(config), rel=0.02, abs=LOG_ROUNDING)
    assert_cache_is_as_planned(folder, converted.path)


@pytest.mark.parametrize("name", [*FAMILIES, *OTHERS])
def test_a_folders_layers_keep_what_transformers_keeps(shared, folder, name):
    import torch
    from transformers import AutoModelForCausalLM

    model, length = AutoModelForCausalLM.from_pretrained(folder, dtype="float32"), 40
    with torch.no_grad():
        kept = model(torch.arange(length)[None], use_cache=True).past_key_values.layers
    for planned, layer in zip(shared.catalog.get(name).cache, kept, strict=True):
        rows = [part for part in (getattr(layer, "keys", None), getattr(layer, "values", None)) if part is not None]
        # A window holds all but the token that is next.
        assert sum(part.numel() for part in rows) == planned.per_token * (
            planned.window - 1 if planned.window else length
        )
        states = [*getattr(layer, "recurrent_states", {}).values()]
        states += [state[..., 1:] for state in getattr(layer, "conv_states", {}).values()]  # its oldest is not needed
        assert sum(state.numel() for state in states if state is not None) == planned.state


@pytest.mark.parametrize(
    ("kind", "published"),
    [
        ("gemma4_text", {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 16,
                         "head_dim": 32, "global_head_dim": 128, "attention_k_eq_v": True,
                         "num_global_key_value_heads": 1}),
        ("lfm2", {"full_attn_idxs": [2], "conv_L_cache": 3}),
        ("falcon", {"multi_query": True, "num_key_value_heads": ...}),
        ("nemotron_h", {"hybrid_override_pattern": "M-*E", "head_dim": 32, "mamba_num_heads": 8, "mamba_head_dim": 32,
                        "ssm_state_size": 16, "n_groups": 2, "conv_kernel": 4}),
        ("kimi_linear", {"kv_lora_rank": 64, "qk_rope_head_dim": 32, "linear_attn_config": {"full_attn_layers": [3],
                         "kda_layers": [1, 2, 4], "head_dim": 16, "num_heads": 2, "short_conv_kernel_size": 4}}),
    ],
)  # fmt: skip
def test_a_published_config_means_what_transformers_makes_of_it(kind, published):
    from transformers import AutoConfig

    shape = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
    stated = {key: value for key, value in (shape | published).items() if value is not ...}
    rewritten = AutoConfig.for_model(kind, **copy.deepcopy(stated)).to_dict()
    for key in ("global_head_dim", "full_attn_idxs", "multi_query", "hybrid_override_pattern", "linear_attn_config"):
        rewritten.pop(key, None)
    assert config_cache(stated | {"model_type": kind}) == config_cache(rewritten)


@pytest.mark.parametrize("name", ["olmo3"])
def test_on_pytorch_a_window_saves_memory_only_outside_the_pool(shared, folder, name):
    layer = 2 * 2 * 32 * 2  # keys and values, heads, their size, bytes
    assert cache_of(plan_on(shared, machine(16), name, "fp16")) == layer * (2048 + 3 * 8 * 16)
    random_family(folder.with_name("mistral"), "mistral", head_dim=32, sliding_window=16)
    assert cache_of(plan_on(shared, machine(16), "mistral", "fp16")) == layer * 4 * 2048
    config = folder.with_name("mistral") / "config.json"  # its language model is pooled inside a vision model too
    config.write_text(json.dumps({"model_type": "mistral3", "text_config": json.loads(config.read_text())}))
    assert cache_of(plan_on(shared, machine(16), "mistral", "fp16")) == layer * 4 * 2048


VALUES = st.one_of(st.none(), st.booleans(), st.integers(-3, 9), st.just(2**40), st.floats(), st.text(max_size=3))
VALUES |= st.lists(VALUES | st.sampled_from(["mamba", "sliding_attention", "hybrid"]), max_size=5)
GGUF_KEYS = ["block_count", "nextn_predict_layers", "embedding_length", "full_attention_interval", "ssm.conv_kernel",
             "shortconv.l_cache", *(f"attention.{key}" for key in ("head_count", "head_count_kv", "sliding_window",
             "sliding_window_pattern", "shared_kv_layers", "recurrent_layers", "kv_source_map"))]  # fmt: skip
CONFIG_KEYS = ["num_hidden_layers", "layer_types", "hidden_size", "num_attention_heads", "sliding_window", "model_type",
               "per_layer_config", "attn_layer_period", "attn_layer_indices", "num_kv_shared_layers"]  # fmt: skip


@settings(max_examples=30)
@given(
    st.sampled_from(["gemma3", "qwen35", "mamba", "nemotron_h"]),
    st.dictionaries(st.sampled_from(GGUF_KEYS), VALUES),
    st.dictionaries(st.sampled_from(CONFIG_KEYS), VALUES),
)
def test_any_header_gives_sizes_that_are_not_negative(architecture, own, config):
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": value for key, value in own.items()}
    layers = (*gguf_cache(metadata), *config_cache(config), *converted_cache(config))
    assert all(min(layer.keys, layer.values, layer.window, layer.state) >= 0 for layer in layers)
