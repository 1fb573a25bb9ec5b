"""Copies as GPTQ, AWQ and bitsandbytes weights, and llm-awq's search results."""

import io
import json
import os
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from loadstone.errors import LoadstoneError
from loadstone.lab.evaluation import Subject
from loadstone.lab.quantizing import RECORD_NAME
from loadstone.lab.torch_copies import SearchResults
from loadstone.lab.workers import shards
from loadstone.models.loaders.quantized import KERNEL_ENVIRONMENT
from loadstone.tasks import Task
from scripts.harness import ROOT, command_environment
from tests.support import models
from tests.support.data import DEVICES, TINY_LLAMA, copy_model, expected, mean_difference, read_json
from tests.support.lab import CORPUS, evaluate, full_disk, quantize

FLOAT = expected("llama-fp16")
FEW = {"samples": 8, "length": 64}
TASK = Task("Quantizing")


def results_file(**content):
    torch.save(content, buffer := io.BytesIO())
    return SearchResults("found.pt", buffer.getvalue())


def codes(entry):
    tensors = load_file(entry.path / "model.safetensors")
    words = torch.cat([tensor.flatten() for name, tensor in sorted(tensors.items()) if name.endswith("qweight")])
    return words[:, None] >> torch.arange(0, 32, 4) & 15


@pytest.mark.parametrize("device", DEVICES)
def test_transformers_loads_what_gptqmodel_made_and_the_saved_search_gives_the_same_again(shared, device):
    home = shared.settings.model_dirs[0]
    copy_model(source := home / "tiny", _attn_implementation="somebody/kernels")
    (source / "model.safetensors").rename(source / "weights.safetensors")
    gptq = quantize(
        shared, "tiny", "gptq", CORPUS, act_order="on", symmetric="off", group_size=32, device=device, **FEW
    )
    awq = quantize(shared, "llama-fp16", "awq", CORPUS, group_size=32, device=device, **FEW)
    found = SearchResults("found.pt", (awq.entry.path / "awq-search-results.pt").read_bytes())
    applied = quantize(shared, "llama-fp16", "awq", results=found)
    made = gptq, awq, applied
    assert sorted(os.listdir(home)) == ["llama-fp16-AWQ-4bit", "llama-fp16-AWQ-4bit-g32", "tiny", "tiny-GPTQ-4bit-g32"]
    assert (codes(applied.entry) == codes(awq.entry)).float().mean() > 0.99
    assert (gptq.entry.checkpoint.act_order, gptq.entry.checkpoint.symmetric) == (True, False)
    assert read_json(gptq.entry.path / RECORD_NAME)["calibration"].items() >= (FEW | {"text": "with.txt"}).items()
    assert not any(str(home) in path.read_text() for path in home.glob("*/*.json"))
    assert read_json(awq.entry.path / "tokenizer.json") == read_json(TINY_LLAMA / "tokenizer.json")
    assert not quantize(shared, "llama-fp16", "awq", CORPUS, group_size=32, **FEW).is_new
    assert not shared.lab.quantizer.plan(
        "llama-fp16", "awq", FEW | {"group_size": 32, "seed": 1}, TASK, CORPUS
    ).existing

    command = [sys.executable, "-m", "tests.lab.with_gptqmodel", *(one.entry.path for one in made)]
    run = subprocess.run(
        command, cwd=ROOT, env=command_environment() | KERNEL_ENVIRONMENT, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    (agreeing, clipped), *logprobs = json.loads(re.search(r"Found: (.*\])", run.stdout)[1])
    assert (agreeing > 0.99, clipped > 0.3) == (True, True)
    # No further from the floats than AutoGPTQ's and AutoAWQ's own copies, give or take.
    for own, theirs in zip(logprobs, ("llama-gptq-4bit-g32", "llama-awq-gemm", "llama-awq-gemm"), strict=True):
        distances = [
            mean_difference(one, FLOAT["prompt_logprobs"]) for one in (own, expected(theirs)["prompt_logprobs"])
        ]
        assert 0 < distances[0] < 1.5 * distances[1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("method", "options", "theirs"),
    [
        ("8bit", {}, {"load_in_8bit": True}),
        (
            "4bit",
            {"quant_type": "fp4", "double_quant": "on"},
            {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
        ),
    ],
)
def test_bitsandbytes_saves_what_transformers_would_make(shared, method, options, theirs, device):
    made = quantize(shared, "llama-fp16", method, device=device, **options)
    fresh = AutoModelForCausalLM.from_pretrained(
        TINY_LLAMA, quantization_config=BitsAndBytesConfig(**theirs), device_map="cpu", dtype=torch.float16
    )
    saved = AutoModelForCausalLM.from_pretrained(made.entry.path, device_map="cpu")
    found, wanted = (models.transformers_logprobs(model, FLOAT["prompt_ids"]) for model in (saved, fresh))
    assert (made.entry.kind, mean_difference(found, wanted) < 0.01) == (method, True)


# What comes before which linear layers, as llm-awq has it: an offset norm, a fused layer's values, and an activation.
SEARCHES = {
    "gemma": ("model.layers", {"input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
                               "mlp.up_proj": ("mlp.down_proj",)}),
    "gpt_neox": ("gpt_neox.layers", {"input_layernorm": ("attention.query_key_value",),
                                     "mlp.act": ("mlp.dense_4h_to_h",)}),
    "gpt2": ("transformer.h", {"ln_1": ("attn.c_attn",), "attn.c_attn": ("attn.c_proj",)}),
}  # fmt: skip


@pytest.mark.parametrize("family", SEARCHES)
def test_scales_that_are_applied_once_leave_the_model_as_it_was_but_for_rounding(shared, family):
    own = {"head_dim": 32} if family == "gemma" else {"num_key_value_heads": ...}
    model = AutoModelForCausalLM.from_pretrained(
        models.random_model(shared.settings.model_dirs[0] / "m", family, **own)
    )
    stack, pairs = SEARCHES[family]

    def search(scales_of):
        entries = []
        for block in (f"{stack}.0.", f"{stack}.1."):
            for before, after in pairs.items():
                inputs = model.get_submodule(block + after[0]).weight.shape[family != "gpt2"]
                entries.append((block + before, tuple(block + one for one in after), scales_of(inputs)))
        results = results_file(scale=entries, clip=[])
        return Subject(quantize(shared, "m", "awq", results=results, group_size=16).entry.name, "fp32")

    # A scale for each whole group changes no code, so anything that is not undone shows.
    copies = (
        search(torch.ones),
        search(lambda inputs: torch.tensor([0.25, 4.0]).repeat_interleave(16).repeat(inputs // 32)),
    )
    _, scaled = evaluate(shared, copies[1], reference=copies[0])
    assert scaled.mean_kl < 1e-4


def test_results_that_are_not_for_this_model_are_refused_and_leave_nothing(shared):
    scale = [
        (f"model.layers.{n}.mlp.up_proj", (f"model.layers.{n}.mlp.down_proj",), torch.ones(256)) for n in (0, 1, 2)
    ]
    clip = [("model.layers.0.mlp.up_proj", torch.ones(256, 2, 1))]
    for results, options, words in [
        (SearchResults("found.pt", b"text"), {}, "not a file of llm-awq's"),
        (results_file(scale=scale, clip=[]), {}, "layers.2.mlp.down_proj, which this model does not have"),
        (results_file(scale=scale[:1], clip=[]), {}, "nothing for model.layers.1"),
        (results_file(scale=[(*scale[0][:2], torch.ones(99))], clip=[]), {}, "does not fit"),
        (results_file(scale=scale[:2], clip=clip), {"group_size": 32}, "groups of 64, not 32"),
    ]:
        with pytest.raises(LoadstoneError, match=words):
            quantize(shared, "llama-fp16", "awq", results=results, **options)
    assert os.listdir(shared.settings.model_dirs[0]) == []


def test_bad_orders_are_refused_before_pytorch_starts(shared, monkeypatch):
    models.random_model(shared.settings.model_dirs[0] / "wide", "llama", hidden_size=576, intermediate_size=1536)
    monkeypatch.setattr(shared.models.warm_worker, "child", None)
    for name, method, options, words in [
        ("wide", "gptq", {"group_size": 128}, "are 576 long. Use 64 or 32"),
        ("wide", "awq", {"group_size": 96}, "do not take a group_size of 96"),
        ("wide", "awq", {"bits": 3}, "take 4 bits"),
        ("wide", "awq", {"act_order": "on"}, "no use for act_order"),
        ("wide", "gptq", {"length": 513}, "made for 512 tokens"),
        ("wide", "gptq", {"corpus": CORPUS, "samples": 500}, r"take 128,000. Give more text, or set samples to \d+"),
        ("wide", "8bit", {"corpus": CORPUS}, "needs no calibration text"),
        ("llama-awq-gemm", "4bit", {}, "quantized already"),
        ("llama.gguf", "gptq", {}, "needs a transformers folder"),
    ]:
        with pytest.raises(LoadstoneError, match=words):
            quantize(shared, name, method, **options)
    assert shared.lab.quantizer.plan("wide", "gptq", {}, TASK).plan.settings["group_size"] == 64
    full_disk(monkeypatch)
    with pytest.raises(LoadstoneError, match="of disk space"):
        quantize(shared, "wide", "gptq")


def test_a_large_model_is_written_in_shards_that_transformers_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_SHARD_BYTES", 200_000)
    (copy_model(folder := tmp_path / "m") / "model.safetensors").unlink()
    shards.write_shards(load_file(TINY_LLAMA / "model.safetensors").items(), folder)
    assert len([*folder.glob("model-0000?-of-0000?.safetensors")]) > 2
    assert mean_difference(models.transformers_logprobs(folder, FLOAT["prompt_ids"]), FLOAT["prompt_logprobs"]) < 0.01
