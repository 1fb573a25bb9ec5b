"""Quantized checkpoints and vision models, through the converter."""

import re

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from safetensors.torch import load_file as load_torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from tests.support import models, packing
from tests.support.data import TOKENS, copy_model, edit_json, mean_difference
from tests.support.families import random_family, random_vision_model
from tests.support.ggml import ggml_logprobs, tensors_of
from tests.support.planning import plan, prepare

MOE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}


def packed_family(tmp_path, family, layout, settings, **quantizing):
    """With each expert stored by itself, as GPTQModel has it. Also returns transformers' model with those weights."""
    import defuser

    source = random_family(tmp_path / "source", family, **settings)
    model = AutoModelForCausalLM.from_pretrained(source, dtype="float32", attn_implementation="eager")
    defuser.convert_model(model)
    packing.save({name: one.numpy() for name, one in model.state_dict().items()}, source / "model.safetensors")
    method = "awq" if layout is packing.gemm else "gptq"
    config = {
        "quant_method": method,
        "checkpoint_format": "gptq_v2" * (method == "gptq"),
        "meta": {"quantizer": "gptqmodel"},
    }

    def choose(name):
        return {} if re.search(r"_proj(_qkv|_z)?\.weight", name) else None

    twin = packing.packed_copy(source, tmp_path / "models" / "m", layout, config, choose, **quantizing)
    model.load_state_dict({name: torch.tensor(one) for name, one in load_file(twin / "model.safetensors").items()})
    return model


def gptq(layer):
    return packing.gptq(layer, "v2")


@pytest.mark.parametrize(
    ("family", "layout", "settings"),
    [
        ("qwen3_5_moe_text", gptq, {}),  # it reorders the columns of a matrix too
        ("qwen3_5_moe_text", packing.gemm, {}),
        ("mixtral", gptq, {}),
        ("gpt_oss", gptq, {}),
        ("granitemoehybrid", gptq, {"num_local_experts": 4}),
    ],
)
def test_packed_weights_keep_their_codes_experts_included(shared, tmp_path, family, layout, settings):
    model = packed_family(tmp_path, family, layout, settings, symmetric=layout is gptq)
    options, kind = {"embeddings": "keep"}, "Q4_0" if layout is gptq else "Q4_1"
    likely = plan(shared, "m", options=options).memory.at("cpu").weights
    route = prepare(shared, "m", options=options)
    assert re.search("with the same (weights|codes)", route.summary), route.reason
    assert likely == pytest.approx(route.memory.at("cpu").weights, rel=0.1)
    tensors = tensors_of(route)
    assert {own for name, (own, _) in tensors.items() if name.endswith("_exps.weight")} == {kind}
    down = model.get_parameter(next(n for n, _ in model.named_parameters() if re.search(r"1\..*\.3\.down_proj.w", n)))
    np.testing.assert_allclose(tensors["blk.1.ffn_down_exps.weight"][1][3], down.detach(), atol=2e-4 * (kind == "Q4_1"))
    # llama.cpp rounds the activations, which random weights feel far more than trained ones.
    assert (
        np.median(np.abs(np.subtract(ggml_logprobs(route, TOKENS), models.transformers_logprobs(model, TOKENS)))) < 0.04
    )


def test_gemma_4s_packed_experts_are_joined_again(shared, tmp_path):
    weights = random_family(tmp_path / "source", "gemma4_text", **MOE) / "model.safetensors"
    stored = load_file(weights)
    for name in [name for name in stored if ".experts." in name]:
        owner, _, fused = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
        for number, expert in enumerate(stored.pop(name)):
            halves = zip(parts, np.split(expert, len(parts)), strict=True)
            stored |= {f"{owner}.{number}.{part}.weight": half for part, half in halves}
    packing.save(stored, weights)
    twin = packing.packed_copy(
        weights.parent, tmp_path / "models" / "m", choose=lambda n: {} if "experts." in n else None
    )
    kind, values = tensors_of(prepare(shared, "m"))["blk.2.ffn_gate_up_exps.weight"]
    floats = load_file(twin / "model.safetensors")
    wanted = np.concatenate([floats[f"model.layers.2.experts.3.{part}_proj.weight"] for part in ("gate", "up")])
    assert (kind, np.array_equal(values[3], wanted)) == ("Q4_0", True)


def test_act_order_is_rounded_again_and_says_so(shared, tmp_path):
    model = packed_family(tmp_path, "qwen3_moe", gptq, {}, act_order=True)
    route = prepare(shared, "m", options={"embeddings": "keep"})
    assert "Q8_0 and rounded again" in route.summary
    assert mean_difference(ggml_logprobs(route, TOKENS), models.transformers_logprobs(model, TOKENS)) < 0.03


@pytest.mark.parametrize("block", [[48, 48], None])
def test_fp8(shared, tmp_path, families, block):
    folder, twin = (copy_model(path, families["qwen3_moe"]) for path in (tmp_path / "models" / "m", tmp_path / "twin"))
    stored, floats = load_torch(folder / "model.safetensors"), load_torch(folder / "model.safetensors")
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        rows, columns = stored[name].shape
        scales = torch.rand([-(-rows // 48), -(-columns // 48)] if block else []) / 100 + 0.002
        spread = scales.repeat_interleave(48, 0).repeat_interleave(48, 1)[:rows, :columns] if block else scales
        stored |= {name: (stored[name] / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        stored[name.replace("weight", "activation_scale")] = torch.ones(())
        floats[name] = stored[name].float() * spread
    save_file(stored, folder / "model.safetensors")
    save_file(floats, twin / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": block})
    assert shared.catalog.get("m").precision == "FP8"
    route = prepare(shared, "m")
    kind, values = tensors_of(route)["blk.2.ffn_down_exps.weight"]
    assert (kind, "rounded again" in route.summary) == ("Q8_0", True)
    np.testing.assert_allclose(values[1], floats["model.layers.2.mlp.experts.1.down_proj.weight"], atol=0.0015)
    assert mean_difference(ggml_logprobs(route, TOKENS), models.transformers_logprobs(twin, TOKENS)) < 0.03


def test_mxfp4_keeps_its_blocks(shared, tmp_path, families):
    folder = copy_model(tmp_path / "models" / "m", families["gpt_oss"], quantization_config={"quant_method": "mxfp4"})
    stored, chance = load_torch(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj")) and "experts" in name]:
        experts, inputs, outputs = stored.pop(name).shape
        shape = experts, outputs, inputs // 32
        stored[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=chance, dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.randint(119, 122, shape, generator=chance, dtype=torch.uint8)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", attn_implementation="eager").float()
    assert shared.catalog.get("m").parameters == model.num_parameters()
    route = prepare(shared, "m", options={"embeddings": "keep"})
    kind, values = tensors_of(route)["blk.1.ffn_up_exps.weight"]
    assert (kind, "MXFP4 with the same weights" in route.summary) == ("MXFP4", True)
    assert np.array_equal(values, model.model.layers[1].mlp.experts.gate_up_proj.detach()[..., 1::2].mT)
    assert mean_difference(ggml_logprobs(route, TOKENS), models.transformers_logprobs(model, TOKENS)) < 0.03


def test_bfloat16_that_float16_cannot_hold_and_rounding_to_fit(shared, tmp_path):
    weights = random_family(tmp_path / "models" / "m", "lfm2", dtype="bfloat16") / "model.safetensors"
    stored = load_torch(weights)
    stored["model.layers.0.feed_forward.w2.weight"] *= 2**-20
    save_file(stored, weights)
    kind, values = tensors_of(prepare(shared, "m"))["blk.0.ffn_down.weight"]
    assert (kind, np.array_equal(values, stored["model.layers.0.feed_forward.w2.weight"].float())) == ("BF16", True)
    rounded = tensors_of(prepare(shared, "m", options={"precision": "4bit"}))
    kinds = [rounded[name][0] for name in ("blk.0.ffn_up.weight", "token_embd.weight", "blk.0.shortconv.conv.weight")]
    assert kinds == ["Q4_0", "Q8_0", "F32"]


@pytest.mark.parametrize("kind", ["idefics3", "mistral3", "gemma4", "qwen3_5", "qwen3_vl"])
def test_the_language_model_of_a_vision_model(shared, tmp_path, kind):
    model = random_vision_model(tmp_path / "models" / "m", kind)
    found = ggml_logprobs(prepare(shared, "m"), TOKENS)
    assert mean_difference(found, models.transformers_logprobs(model, TOKENS)) < 0.005
