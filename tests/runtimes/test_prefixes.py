"""PEFT's prefix-tuning and cartridge adapters, against PEFT itself."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM

from loadstone.engine.kv_prefix import KvPrefix
from loadstone.engine.prefix_check import PrefixWriter
from loadstone.errors import LoadstoneError
from loadstone.runtimes.llama_cpp.kv_state import UnknownStateError, read_state
from loadstone.runtimes.opening import open_runtime
from loadstone.settings import Limits
from loadstone.softprompts.peft import peft_files
from loadstone.softprompts.reading import read_path
from tests.runtimes.test_architectures import FAMILIES, LONGROPE
from tests.support import models, packing
from tests.support.adapters import IDS, with_prefix
from tests.support.client import chat, complete, prompt_logprobs
from tests.support.data import TINY_LLAMA, mean_difference
from tests.support.families import random_vision_model
from tests.support.planning import prepare
from tests.support.runtimes import opened, scores

# tests/converter/test_families.py has the other architectures that take one on llama.cpp.
SETTINGS = FAMILIES | {"llama": {"head_dim": 128}, "granite": {"attention_multiplier": 0.2}}


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype="float32", attn_implementation="eager")


def behind(runtime, adapter):
    prompt = read_path("prefix", adapter, Limits())
    prompt.check_runs_on("it", runtime.facts)
    PrefixWriter(runtime).write(1, prefix := KvPrefix.of_rows(prompt.prompt_embeds, prompt.kv_shape))
    return scores(runtime, [0] * len(prefix) + IDS, 1, len(prefix))


def on_ggml(shared, name, **options):
    plan = prepare(shared, name, "llama.cpp", options={"threads": 1, **options})
    return open_runtime(plan.runtime_config, lambda *_: None)[0]


@pytest.mark.parametrize("family", [*SETTINGS, "qwen3_vl"])
def test_each_family_on_both_runtimes(shared, tmp_path, family):
    folder = shared.settings.model_dirs[0] / family
    if family == "qwen3_vl":
        model = random_vision_model(folder, family)
    else:
        model = load(models.random_model(folder, family, **SETTINGS[family]))
    plain, wanted = models.transformers_logprobs(model, IDS), with_prefix(model, tmp_path / "prefix")
    assert mean_difference(plain, wanted) > 0.1
    assert mean_difference(behind(opened(shared, family), tmp_path / "prefix"), wanted) < 0.001
    assert mean_difference(behind(on_ggml(shared, family), tmp_path / "prefix"), wanted) < 0.005


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"flash_attention": "off"}, 0.005),
        ({"cache_type": "q8_0"}, 0.015),
        ({"cache_type": "q8_0", "flash_attention": "off"}, 0.015),
        ({"cache_type": "q4_0"}, 0.15),
    ],
)
def test_every_form_of_llama_cpps_cache(shared, tmp_path, options, tolerance):
    """With heads of 128, a quantized cache's keys and values are rotated, each in its own way."""
    model = load(models.random_model(shared.settings.model_dirs[0] / "m", "llama", head_dim=128, noise=0.04))
    plain, wanted = models.transformers_logprobs(model, IDS), with_prefix(model, tmp_path / "prefix", "CARTRIDGE")
    found = behind(on_ggml(shared, "m", **options), tmp_path / "prefix")
    assert mean_difference(found, wanted) < tolerance < mean_difference(plain, wanted) / 3


def test_longrope_takes_one_only_in_its_short_context(shared, tmp_path):
    settings = LONGROPE | {"original_max_position_embeddings": 256}
    model = load(models.random_model(shared.settings.model_dirs[0] / "m", "phi3", **settings))
    wanted = with_prefix(model, tmp_path / "prefix")
    assert mean_difference(behind(on_ggml(shared, "m", context_length=256), tmp_path / "prefix"), wanted) < 0.005
    with pytest.raises(LoadstoneError, match="context_length of 256"):
        behind(on_ggml(shared, "m", context_length=512), tmp_path / "prefix")


def test_a_runtime_that_loses_a_prefix_is_found_out(shared, tmp_path):
    runtime = on_ggml(shared, "llama-fp16")
    with_prefix(load(TINY_LLAMA), tmp_path / "prefix")
    set_prefix = runtime.set_prefix
    runtime.set_prefix = lambda sequence, prefix: set_prefix(sequence, KvPrefix(prefix.values[:, :, ::-1]))
    with pytest.raises(LoadstoneError, match="gives other scores"):
        behind(runtime, tmp_path / "prefix")

    scores(runtime, IDS)
    state = runtime.snapshot(0).state.tobytes()
    assert read_state(state, 64, mrope=False)[1][0].positions == [*range(len(IDS))]
    for changed in (state[:-1], state + b"\0", state[:16] + bytes(4) + state[16:]):
        with pytest.raises(UnknownStateError):
            read_state(changed, 64, mrope=False)


def test_peft_loads_an_export(tmp_path):
    wanted = with_prefix(load(TINY_LLAMA), tmp_path / "theirs", "CARTRIDGE")
    (tmp_path / "ours").mkdir()
    for name, data in peft_files(read_path("theirs", tmp_path / "theirs", Limits())).items():
        (tmp_path / "ours" / name).write_bytes(data)
    found = models.transformers_logprobs(PeftModel.from_pretrained(load(TINY_LLAMA), tmp_path / "ours"), IDS)
    assert np.allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize("loader", ["llama.cpp", "fp32"])  # test_control_vectors.py has one on flexgen
def test_requests_with_different_prefixes_run_together_and_are_cached(server, loader):
    library = server.home / "softprompts"
    wanted = {f"deep-{seed}": with_prefix(load(TINY_LLAMA), library / f"deep-{seed}", seed=seed) for seed in range(3)}
    wanted[None] = models.transformers_logprobs(TINY_LLAMA, IDS)
    server.load("llama-fp16", loader=loader, threads=1)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda name: prompt_logprobs(server, IDS, soft_prompt=name), wanted)
    for own, its in zip(found, wanted.values(), strict=True):
        assert mean_difference(own, its) < 0.005
    first, again = (chat(server, max_tokens=8, extra_body={"soft_prompt": "deep-0"}) for _ in range(2))
    assert again.choices[0].message.content == first.choices[0].message.content
    assert again.usage.prompt_tokens_details.cached_tokens == again.usage.prompt_tokens - 1
    assert first.usage.prompt_tokens == 24 + chat(server, max_tokens=1).usage.prompt_tokens
    assert complete(server, "", soft_prompt="deep-0", max_tokens=1).usage.prompt_tokens == 25


def test_over_packed_weights(server):
    reference = packing.packed_copy(TINY_LLAMA, server.models / "packed", packing.gptq, symmetric=True)
    wanted = with_prefix(load(reference), server.home / "softprompts" / "over-packed")
    assert server.load("packed", embeddings="keep")["runtime"] == "ggml"
    assert mean_difference(prompt_logprobs(server, IDS, soft_prompt="over-packed"), wanted) < 0.015


def test_what_cannot_work_is_refused_by_its_cause(server, tmp_path):
    library = server.home / "softprompts"
    with_prefix(load(TINY_LLAMA), library / "deep")
    with_prefix(load(TINY_LLAMA), library / "long", slots=600)
    with_prefix(load(models.random_model(tmp_path / "deeper", "llama", num_hidden_layers=3)), library / "other")
    server.load("llama-fp16", loader="llama.cpp", context_length=512)
    for chosen, words in (
        ("other", "for a model with 3 layers, each with 2 key heads of size 32, and llama-fp16 has 2 layers"),
        ("long", "fill the context"),
        ({"name": "deep", "strength": 0.5}, "alone, at strength 1"),
        (["deep", "deep"], "alone, at strength 1"),
    ):
        with pytest.raises(openai.BadRequestError, match=words):
            complete(server, "Hello", soft_prompt=chosen)
