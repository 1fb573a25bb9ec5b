"""Each mapping, with float and with packed weights, against transformers on a tiny model."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM

from loadstone.engine.runtime import Span
from loadstone.runtimes.opening import open_runtime
from loadstone.softprompts.soft_prompt import SoftPrompt
from loadstone.training.geometry import inspect
from tests.support import models, packing
from tests.support.client import complete, prompt_logprobs
from tests.support.data import TOKENS, copy_model, edit_json, mean_difference, read_json
from tests.support.planning import plan, table_of
from tests.support.soft_prompts import write_kobold


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 24, "sliding_window": 16}
GEMMA3_ROPE = {"full_attention": rope("linear", factor=8.0)["rope_parameters"],
               "sliding_attention": {"rope_type": "default", "rope_theta": 100.0}}  # fmt: skip
LONGROPE = rope(
    "longrope", short_factor=np.linspace(1, 3, 12).tolist(), long_factor=[9.0] * 12, partial_rotary_factor=0.75
)
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": None},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 64},
    "gemma2": GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3_text": GEMMA | {"num_hidden_layers": 7, "rope_parameters": GEMMA3_ROPE},
    "phi3": {},
    "gpt2": {"intermediate_size": ..., "num_key_value_heads": ...},
}
VARIANTS = {
    "tied-bf16": ("llama", {"tie_word_embeddings": True, "dtype": "bfloat16"}),
    "wide-heads": ("llama", {"head_dim": 64, "num_key_value_heads": 1}),
    "linear": ("llama", rope("linear", factor=4.0)),
    "dynamic": ("llama", rope("dynamic", factor=4.0)),
    "llama3": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64),
    ),
    "yarn": ("llama", rope("yarn", factor=4.0, original_max_position_embeddings=128)),
    "qwen2-yarn": ("qwen2", rope("yarn", factor=4.0, original_max_position_embeddings=128)),
    "qwen3-linear": ("qwen3", rope("linear", factor=2.0) | {"head_dim": 32}),
    "gemma3-pattern": (
        "gemma3_text",
        GEMMA | {"layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": 4.0},
    ),
    "phi3-longrope": ("phi3", LONGROPE | {"original_max_position_embeddings": 256}),
}


def on_ggml(server, name, **options):
    info = server.load(name, **options)
    assert info["runtime"] == "ggml", info["reason"]
    return prompt_logprobs(server, TOKENS)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, server):
    return models.random_model(server.models / request.param, request.param, **FAMILIES[request.param])


def test_float_weights(server, family):
    assert mean_difference(on_ggml(server, family.name), models.transformers_logprobs(family, TOKENS)) < 0.003


@pytest.mark.parametrize("layout", [packing.gptq, packing.gemm])
def test_packed_weights(server, family, layout):
    name = f"{family.name}-{layout.__name__}"
    twin = packing.packed_copy(family, server.models / name, layout, symmetric=layout is packing.gptq)
    wanted = models.transformers_logprobs(twin, TOKENS)
    difference = mean_difference(on_ggml(server, name, embeddings="keep"), wanted)
    # Random weights feel llama.cpp's rounding of activations more than trained ones, and the weights' own far more.
    assert difference < min(0.03, mean_difference(models.transformers_logprobs(family, TOKENS), wanted) / 5)


def test_a_soft_prompt_of_embeddings_equals_their_tokens(server, shared, family):
    with torch.no_grad():
        rows = AutoModelForCausalLM.from_pretrained(family).get_input_embeddings()(torch.tensor(TOKENS[:8]))
    write_kobold(server.home / "softprompts" / f"{family.name}.zip", rows.numpy())
    found = prompt_logprobs(server, TOKENS[8:40], model=family.name, soft_prompt=family.name)
    wanted = models.transformers_logprobs(family, TOKENS[:40])[8:]
    assert mean_difference(found, wanted) < 0.003

    copy_model(shared.settings.model_dirs[0] / "own", family)
    on_torch, _ = open_runtime(plan(shared, "own", "fp32", options={"device": "cpu"}).runtime_config, lambda *_: None)
    on_torch.run([Span(0, 0, rows.numpy(), 0)])
    logprobs = torch.tensor(on_torch.run([Span(0, 8, TOKENS[8:39], 31)])[0]).log_softmax(-1)
    assert mean_difference(logprobs[range(31), TOKENS[9:40]].tolist(), wanted) < 0.003

    inspected = inspect(SoftPrompt("rows", rows.numpy()), table_of(shared, "own"), lambda *_: None)
    assert [vector.nearest[0][1] for vector in inspected.vectors] == pytest.approx([1] * 8)
    assert inspected.token_norm == pytest.approx(float(rows.norm(dim=1).mean()), rel=0.15)


@pytest.mark.parametrize("name", VARIANTS)
def test_variants(server, name):
    folder = models.random_model(server.models / name, VARIANTS[name][0], **VARIANTS[name][1])
    found = on_ggml(server, name, context_length=256)
    assert mean_difference(found, models.transformers_logprobs(folder, TOKENS)) < (0.015 if "bf16" in name else 0.003)


def test_the_text_model_of_gemma_3_with_vision(server):
    folder = models.random_model(server.models / "vision", "gemma3_text", **FAMILIES["gemma3_text"])
    wanted, text = models.transformers_logprobs(folder, TOKENS), read_json(folder / "config.json")
    weights = {f"language_model.{name}": values for name, values in load_file(folder / "model.safetensors").items()}
    packing.save(weights | {"vision_tower.patch.weight": np.ones(3, np.float32)}, folder / "model.safetensors")
    # As Google's own configs spell it.
    for key in ("rope_parameters", "layer_types", "_sliding_window_pattern", "architectures"):
        del text[key]
    text |= {"rope_theta": 500.0, "rope_local_base_freq": 100.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    (folder / "config.json").write_text("{}")
    edit_json(folder / "config.json", model_type="gemma3", text_config=text, vision_config={})
    assert mean_difference(on_ggml(server, "vision"), wanted) < 0.003


def test_longrope_past_its_original_length_goes_to_torch_which_reads_the_text_again(server):
    folder = models.random_model(server.models / "long", "phi3", **LONGROPE, original_max_position_embeddings=64)
    assert "Past 64 tokens" in server.load("long")["reason"]
    for length in (40, 30, 64, 65, 140, 100, 50, 70):
        reply = complete(server, TOKENS[:length], max_tokens=1, logprobs=0, logit_bias={TOKENS[length]: 100})
        model = AutoModelForCausalLM.from_pretrained(folder)
        with torch.no_grad():
            wanted = model(torch.tensor([TOKENS[:length]])).logits[0, -1].log_softmax(-1)[TOKENS[length]]
        assert reply.choices[0].logprobs.token_logprobs[0] == pytest.approx(float(wanted), abs=1e-3)
