"""Quantized checkpoints, end to end, against the libraries that made them or against the same weights as floats."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.support import models, packing
from tests.support.client import assert_matches, prompt_logprobs
from tests.support.data import CHECKPOINTS, DEVICES, TINY_LLAMA, edit_json, expected, mean_difference
from tests.support.soft_prompts import assert_rows_equal_their_tokens

PACKED = sorted(path.name for path in CHECKPOINTS.iterdir() if "fp16" not in path.name)
IDS = expected("llama-fp16")["prompt_ids"]


def float_source(name):
    return CHECKPOINTS / f"{name.partition('-')[0]}-fp16"


def difference(server, twin):
    return mean_difference(prompt_logprobs(server, IDS), models.transformers_logprobs(twin, IDS))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", PACKED)
def test_auto_repacks_it(server, name, device):
    assert server.load(name, loader="auto", device=device)["runtime"] == "ggml"
    assert_matches(server, expected(name), 0.015)
    assert_rows_equal_their_tokens(server, float_source(name), 0.015)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", PACKED)
def test_its_torch_loader_keeps_every_layer_on_a_kernel(server, name, device):
    info = server.load(name, loader="gptq" if "gptq" in name else "awq", device=device)
    assert (info["runtime"], info["notes"]) == ("torch", [])
    assert_matches(server, expected(name), 0.03)
    assert_rows_equal_their_tokens(server, float_source(name), 0.03)


def test_a_float_loader_unpacks_it(server):
    assert "unpacked to float32" in server.load("gpt2-gptq-4bit-g64", loader="fp32")["route"]
    assert_matches(server, expected("gpt2-gptq-4bit-g64"), 0.002)


def test_per_layer_overrides_and_groups_that_no_kernel_takes(server):
    def overrides(name):
        return (
            None if "o_proj" in name else {"bits": 8} if ".1." in name else {"group_size": 48} if "up" in name else {}
        )

    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "dynamic": {r"+:.*\.1\..*": {"bits": 8}}}
    twin = packing.packed_copy(TINY_LLAMA, server.models / "mixed", config=config, choose=overrides)
    assert "Q4_0 and Q8_0" in server.load("mixed")["route"]
    assert difference(server, twin) < 0.015
    assert "fits 1 of its packed layers" in server.load("mixed", loader="gptq")["notes"][0]
    assert difference(server, twin) < 0.03


@pytest.mark.parametrize("tied", [False, True])
def test_shards_under_autogptqs_names_with_a_packed_head(server, tied):
    folder = server.models / f"shards-{tied}"
    twin = packing.packed_copy(TINY_LLAMA, folder, config={"quant_method": "gptq", "bits": 4, "lm_head": True})
    floats, packed = load_file(twin / "model.safetensors"), load_file(folder / "model.safetensors")
    head = packing.quantize(packed.pop("lm_head.weight"), bits=8)
    packing.save(floats | {"lm_head.weight": head.weights}, twin / "model.safetensors")
    packed |= {f"lm_head.{suffix}": values for suffix, values in packing.gptq(head).items()}
    (folder / "model.safetensors").unlink()
    files = {name: f"gptq_model-4bit-32g-0000{1 + at % 2}-of-00002.safetensors" for at, name in enumerate(packed)}
    for file in set(files.values()):
        packing.save({name: packed[name] for name in packed if files[name] == file}, folder / file)
    (folder / "gptq_model-4bit-32g.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    edit_json(folder / "config.json", tie_word_embeddings=tied)
    for loader, allowed in (("auto", 0.015), ("gptq", 0.03)):
        assert server.load(folder.name, loader=loader)["notes"] == []
        assert difference(server, twin) < allowed


def test_another_architecture_goes_to_the_kernels_with_its_scaled_activations(server):
    source = models.random_model(server.home / "neox", "gpt_neox", num_key_value_heads=...)
    weights, divisor = load_file(source / "model.safetensors"), np.linspace(0.3, 3, 256, dtype=np.float32)
    scaled = [name for name in weights if name.endswith("dense_4h_to_h.weight")]
    packing.save(weights | {name: weights[name] * divisor for name in scaled}, source / "model.safetensors")
    twin = packing.packed_copy(source, server.models / "neox", packing.gemm, symmetric=False)
    floats, packed = (load_file(folder / "model.safetensors") for folder in (twin, server.models / "neox"))
    packing.save(floats | {name: floats[name] / divisor for name in scaled}, twin / "model.safetensors")
    divisors = {name.replace("dense_4h_to_h.weight", "act.scales"): divisor for name in scaled}
    packing.save(packed | divisors, server.models / "neox" / "model.safetensors")
    info = server.load("neox")
    assert ("GPTQModel's kernels" in info["route"], info["notes"]) == (True, [])
    assert difference(server, twin) < 0.03


def test_packed_experts_that_transformers_fuses_each_get_a_kernel(server):
    source = models.random_model(server.home / "moe", "mixtral", num_local_experts=2, intermediate_size=64)
    twin = packing.packed_copy(source, server.models / "moe", choose=lambda name: None if ".gate." in name else {})
    assert server.load("moe", loader="gptq")["notes"] == []
    assert difference(server, twin) < 0.03


def test_a_bias_that_the_config_lacks_is_dropped_only_if_it_is_zero(server):
    twin = packing.packed_copy(TINY_LLAMA, server.models / "biased")
    bias, path = {"model.layers.0.mlp.down_proj.bias": np.full(128, 0.2, np.float16)}, "model.safetensors"
    packing.save(load_file(server.models / "biased" / path) | bias, server.models / "biased" / path)
    model = AutoModelForCausalLM.from_pretrained(twin, dtype="float32")
    model.model.layers[0].mlp.down_proj.bias = torch.nn.Parameter(torch.full((128,), 0.2))
    assert "is not zero" in server.load("biased")["reason"]
    assert difference(server, model) < 0.03


@pytest.mark.parametrize(
    ("name", "weights", "loaders"),
    [
        ("w4a16", {"num_bits": 4, "strategy": "group", "group_size": 64, "symmetric": True}, ["auto", "gptq"]),
        ("w4a16-asymmetric", {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}, ["auto"]),
        ("w8a16", {"num_bits": 8, "strategy": "channel", "symmetric": True}, ["auto", "gptq"]),
    ],
)
def test_compressed_tensors_against_its_own_library(server, name, weights, loaders):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model, folder = AutoModelForCausalLM.from_pretrained(TINY_LLAMA, dtype="float32"), server.models / name
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            grouped = module.weight.data.reshape(*module.weight_scale.shape, -1)
            module.weight_scale.data, points = calculate_qparams(grouped.amin(-1), grouped.amax(-1), scheme.weights)
            module.weight_zero_point.data = points.to(module.weight_zero_point.dtype)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    models.copy_tokenizer(folder)
    for loader in loaders:
        info = server.load(name, loader=loader)
        assert (info["runtime"], info["notes"]) == ("ggml" if loader == "auto" else "torch", [])
        assert difference(server, folder) < (0.015 if loader == "auto" else 0.03)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("loader", "options", "theirs"),
    [
        ("8bit", {}, {"load_in_8bit": True}),
        ("4bit", {"quant_type": None, "double_quant": None}, {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}),
        (
            "4bit",
            {"quant_type": "fp4", "double_quant": True},
            {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
        ),
    ],
)
def test_bitsandbytes_against_plain_transformers(start_server, loader, options, theirs, device):
    server, config = start_server("--verbose"), BitsAndBytesConfig(**theirs)
    model = AutoModelForCausalLM.from_pretrained(
        TINY_LLAMA, dtype="float32", quantization_config=config, device_map="cpu"
    )
    model.save_pretrained(server.models / "saved")
    models.copy_tokenizer(server.models / "saved")
    allowed = 0.001 if device == "cpu" else 0.03
    server.load("llama-fp16", loader=loader, device=device, **options)
    lines = len(server.log.read_text().splitlines())
    assert difference(server, model) < allowed
    assert len(server.log.read_text().splitlines()) == lines
    assert_rows_equal_their_tokens(server, TINY_LLAMA, 0.03)
    assert "as saved" in server.load("saved", device=device)["route"]
    assert difference(server, model) < allowed
