"""LoRA adapters, against PEFT."""

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.support import models, packing
from tests.support.adapters import IDS, with_lora
from tests.support.client import complete, error_of, prompt_logprobs
from tests.support.data import CHECKPOINTS, DEVICES, TINY_LLAMA, edit_json, mean_difference


@pytest.fixture(scope="module")
def adapter(server):
    """PEFT's results for it at each scale."""
    settings = {"use_rslora": True, "rank_pattern": {"q_proj": 8}, "alpha_pattern": {r"1\.mlp\.up_proj": 30}}
    return {scale: with_lora(TINY_LLAMA, server.home / "loras" / "style", scale, **settings) for scale in (0, 0.5, 1)}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "loader"), [("llama-fp16", "fp32"), ("llama-fp16", "auto"), ("llama.gguf", "auto")])
def test_it_is_applied_scaled_and_removed_with_no_reload(server, adapter, name, loader, device):
    assert min(mean_difference(adapter[0.5], adapter[other]) for other in (0, 1)) > 0.025
    pid = server.load(name, loader=loader, device=device)["worker_pid"]
    for options, scale in (({"lora": "style"}, 1), ({"lora_scale": 0.5}, 0.5), ({"lora": None, "lora_scale": None}, 0)):
        assert server.load(name, **options)["worker_pid"] == pid
        assert complete(server, IDS, max_tokens=1).usage.prompt_tokens_details.cached_tokens == 0
        assert mean_difference(prompt_logprobs(server, IDS), adapter[scale]) < 0.005


@pytest.mark.parametrize(("loader", "tolerance"), [("llama.cpp", 0.015), ("gptq", 0.03)])
def test_on_packed_weights(server, loader, tolerance):
    twin = packing.packed_copy(TINY_LLAMA, server.models / f"packed-{loader}")
    wanted = with_lora(twin, server.home / "loras" / "for-packed")
    server.load(f"packed-{loader}", loader=loader, lora="for-packed")
    assert mean_difference(prompt_logprobs(server, IDS), wanted) < tolerance


def test_on_bitsandbytes(server, adapter):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = AutoModelForCausalLM.from_pretrained(
        TINY_LLAMA, dtype="float32", quantization_config=config, device_map="cpu"
    )
    wanted = models.transformers_logprobs(PeftModel.from_pretrained(base, server.home / "loras" / "style"), IDS)
    server.load("llama-fp16", loader="4bit", device="cpu", lora="style")
    assert mean_difference(prompt_logprobs(server, IDS), wanted) < 0.005
    server.load("llama-fp16", lora=None)


@pytest.mark.parametrize("family", ["gpt2", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3"])
def test_on_each_architecture_that_llama_cpp_runs(server, family):
    is_gpt2 = family == "gpt2"
    base = CHECKPOINTS / "gpt2-fp16" if is_gpt2 else models.random_model(server.models / family, family)
    wanted = with_lora(base, server.home / "loras" / family, fan_in_fan_out=is_gpt2)
    server.load(base.name, loader="llama.cpp", lora=family)
    assert mean_difference(prompt_logprobs(server, IDS), wanted) < 0.005


@pytest.mark.parametrize("loader", ["llama.cpp", "fp32"])
def test_one_that_cannot_be_applied_leaves_the_one_in_use(server, adapter, loader):
    loras = server.home / "loras"
    with_lora(models.random_model(server.home / "narrow", "llama", intermediate_size=64), loras / "narrow")
    with_lora(TINY_LLAMA, loras / "whole-head", modules_to_save=["lm_head"])
    with_lora(TINY_LLAMA, loras / "dora")
    edit_json(loras / "dora" / "adapter_config.json", use_dora=True)
    pid = server.load("llama-fp16", loader=loader, lora="style")["worker_pid"]
    for name, words in (
        ("narrow", "as [128, 64], and this model's is [128, 256]"),
        ("whole-head", "lm_head"),
        ("dora", "use_dora"),
    ):
        assert words in error_of(server.try_load("llama-fp16", lora=name))
    assert "Choose from" in error_of(server.try_load("llama-fp16", lora="../loras/style"), 404)
    assert (server.info()["worker_pid"], server.info()["options"]["lora"]) == (pid, "style")
    assert mean_difference(prompt_logprobs(server, IDS), adapter[1]) < 0.005
    server.load("llama-fp16", lora=None)


def test_the_flags(start_server, tmp_path):
    wanted = with_lora(TINY_LLAMA, tmp_path / "elsewhere" / "style", 0.5)
    server = start_server("--model=llama-fp16", f"--lora-dir={tmp_path}/elsewhere", "--lora=style", "--lora-scale=0.5")
    assert mean_difference(prompt_logprobs(server, IDS), wanted) < 0.005
