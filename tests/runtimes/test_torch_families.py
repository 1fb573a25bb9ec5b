"""Today's families on PyTorch: alone, with a soft prompt, with a LoRA, in training, packed, and in vision models."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.numpy import load_file
from safetensors.torch import load_file as load_torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from loadstone.engine.runtime import Adapter, Span
from loadstone.errors import BadFileError, LoadError
from loadstone.formats.text_part import WRAPPER_TYPES
from loadstone.training.samples import Sample
from loadstone.training.trainer.loading import open_model
from loadstone.training.trainer.network import Network
from tests.support import models, packing
from tests.support.data import TOKENS, copy_model, edit_json, mean_difference, read_json
from tests.support.families import FAMILIES, SOFT_PROMPT_TOKENS, WRAPPERS, random_vision_model
from tests.support.runtimes import opened, scores
from tests.support.training import plan_training_load

IDS = TOKENS[:24]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj", "mlp.gate.weight", "mlp.router.weight"]


def reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype="float32", attn_implementation="eager")


def for_training(shared, name, precision="auto"):
    return open_model(replace(plan_training_load(shared, name, precision), threads=1), lambda *_: None)[0]


def with_lora(model, target, **settings):
    """Saves a random adapter for every linear layer. Returns PEFT's log-probabilities with it."""
    torch.manual_seed(0)
    linears = [path for path, module in model.named_modules() if type(module) is torch.nn.Linear and "layers." in path]
    adapted = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules=linears, **settings))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    adapted.save_pretrained(target)
    return models.transformers_logprobs(adapted, IDS)


def assert_lora_matches(runtime, folder, wanted, tolerance=0.001):
    def scores_with(adapter):
        runtime.set_adapter(adapter)
        runtime.truncate(0, 0)
        return scores(runtime, IDS)

    plain = scores_with(None)
    scores_with(Adapter("earlier", folder, 0.5))
    assert mean_difference(scores_with(Adapter("lora", folder, 1)), wanted) < tolerance
    assert mean_difference(plain, wanted) > 0.02
    assert scores_with(None) == plain


def assert_has_transformers_gradient(own_model, model):
    rows = np.random.default_rng(0).normal(0, 0.1, (4, 128)).astype(np.float32)
    own, theirs = (torch.tensor(rows, requires_grad=True) for _ in range(2))
    samples = [Sample(tuple(tokens), tuple(range(1, len(tokens)))) for tokens in (IDS[:5], IDS[5:11])]
    network = Network(own_model, 512)
    network.recompute_layers()
    torch.cat([logits for _, logits in network.passes(own, samples)]).logsumexp(-1).sum().backward()
    for sample in samples:
        embeds = torch.cat([theirs, model.get_input_embeddings()(torch.tensor(sample.tokens[:-1]))])
        model.requires_grad_(False)(inputs_embeds=embeds[None]).logits[0, 4:].logsumexp(-1).sum().backward()
    np.testing.assert_allclose(own.grad, theirs.grad, atol=2e-3 * float(theirs.grad.abs().max()))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_alone_with_a_soft_prompt_with_a_lora_and_in_training(shared, families, family, tmp_path):
    folder = copy_model(shared.settings.model_dirs[0] / family, families[family])
    runtime, expected = opened(shared, family), read_json(folder / "expected.json")
    ids, wanted = expected["prompt_ids"], expected["prompt_logprobs"]
    assert mean_difference(scores(runtime, ids), wanted) < 0.001
    runtime.run([Span(1, 0, np.load(families.root / f"{family}.npy"), 0)])
    assert mean_difference(scores(runtime, ids, 1, SOFT_PROMPT_TOKENS), wanted[SOFT_PROMPT_TOKENS:]) < 0.001

    model = reference(folder)
    assert_has_transformers_gradient(for_training(shared, family), model)
    fused = [target for target in EXPERTS if any(name.endswith(target) for name, _ in model.named_parameters())]
    patterns = {"rank_pattern": {"experts.down_proj": 2}, "alpha_pattern": {"gate_up_proj": 20}}
    with_experts = {"target_parameters": fused, **patterns} if fused else {}
    assert_lora_matches(runtime, tmp_path / "lora", with_lora(model, tmp_path / "lora", **with_experts))


def test_a_lora_from_before_experts_were_fused_and_one_for_other_experts(shared, families, tmp_path):
    folder, chance = (
        copy_model(shared.settings.model_dirs[0] / "mixtral", families["mixtral"]),
        np.random.default_rng(0),
    )
    weights, factors = load_file(folder / "model.safetensors"), {}
    for name in (name for name in weights if "block_sparse_moe" in name and ".experts.1.w3" not in name):
        up, down = chance.normal(0, 0.05, (len(weights[name]), 4)), chance.normal(0, 0.05, (4, weights[name].shape[1]))
        weights[name] = (weights[name] + 2 * up @ down).astype(np.float32)
        stem = f"base_model.model.{name.removesuffix('.weight')}"
        factors |= {f"{stem}.lora_A.weight": down.astype("f4"), f"{stem}.lora_B.weight": up.astype("f4")}
    merged = packing.save(weights, copy_model(tmp_path / "merged", folder) / "model.safetensors").parent
    LoraConfig(r=4, lora_alpha=8, target_modules=["w1", "w2", "w3", "gate"]).save_pretrained(tmp_path / "lora")
    packing.save(factors, tmp_path / "lora" / "adapter_model.safetensors")
    runtime = opened(shared, "mixtral", "flexgen", percent="0 0 0 100 0 100", dtype="fp32")
    assert_lora_matches(runtime, tmp_path / "lora", models.transformers_logprobs(merged, IDS))

    with_lora(reference(families["qwen3_moe"]), tmp_path / "other", target_parameters=EXPERTS[:2])
    with pytest.raises(LoadError, match=re.escape("as [4, 128, 128], and this model's is [4, 512, 128]")):
        runtime.set_adapter(Adapter("other", tmp_path / "other", 1))


def one_by_one(source, target):
    """A copy with each expert's layers stored by themselves, by the library that does so for GPTQModel."""
    import defuser

    model = reference(source)
    defuser.convert_model(model)
    state = {name: tensor.detach().numpy() for name, tensor in model.state_dict().items()}
    assert any(".experts.3.gate_proj." in name for name in state)
    return packing.save(state, copy_model(target, source) / "model.safetensors").parent, model


def packed_family(shared, families, family, tmp_path, **config):
    """Its experts and attention, in groups of 32. Returns transformers' model with the same weights."""
    source, model = one_by_one(families[family], tmp_path / "source")
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32} | config
    layout = packing.gemm if config["quant_method"] == "awq" else packing.gptq

    def choose(name):
        return {} if re.search(r"_proj\.weight", name) and ".experts.2.up_proj" not in name else None

    twin = packing.packed_copy(source, shared.settings.model_dirs[0] / "packed", layout, config, choose)
    model.load_state_dict({name: torch.tensor(one) for name, one in load_file(twin / "model.safetensors").items()})
    return model


def test_packed_experts_stay_packed_in_training_and_take_a_lora(shared, families, tmp_path):
    model = packed_family(shared, families, "qwen3_moe", tmp_path, quant_method="awq")
    own = for_training(shared, "packed", "packed")
    assert [name for name, _ in own.named_parameters() if ".0.mlp.experts" in name] == [
        "model.layers.0.mlp.experts.2.up_proj.weight"
    ]
    assert_has_transformers_gradient(own, model)
    fused = reference(tmp_path / "models" / ".packed-twin")
    wanted = with_lora(fused, tmp_path / "lora", target_parameters=EXPERTS[:2])
    assert_lora_matches(opened(shared, "packed"), tmp_path / "lora", wanted)


def test_gpt_oss_as_gptqmodel_splits_it_and_no_other_way(shared, families, tmp_path):
    model = packed_family(shared, families, "gpt_oss", tmp_path, meta={"quantizer": ["gptqmodel:7.7.0"]})
    assert mean_difference(scores(opened(shared, "packed"), IDS), models.transformers_logprobs(model, IDS)) < 0.001
    edit_json(tmp_path / "models" / "packed" / "config.json", quantization_config={"quant_method": "gptq"})
    with pytest.raises(LoadError, match="split this model's experts in different ways"):
        opened(shared, "packed")


@pytest.mark.parametrize(
    ("family", "suffix", "block", "config"),
    [
        ("qwen3_moe", "_scale_inv", (48, 48), {"quant_method": "fp8", "weight_block_size": [48, 48]}),
        ("ministral3", "_scale_inv", None, {"quant_method": "fp8", "activation_scheme": "static"}),
        ("lfm2", "_scale", (1, 999), {"quant_method": "compressed-tensors", "format": "float-quantized"}),
    ],
)
def test_fp8_with_a_scale_for_each_block_matrix_or_row(shared, families, tmp_path, family, suffix, block, config):
    folder = copy_model(tmp_path / "models" / "fp8", families[family], quantization_config=config)
    stored, floats = (load_torch(folder / "model.safetensors") for _ in range(2))
    torch.manual_seed(0)
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        (rows, columns), (height, width) = stored[name].shape, block or (999, 999)
        scales = torch.rand(-(-rows // height), -(-columns // width)) / 100 + 0.002
        spread = torch.kron(scales, torch.ones(height, width))[:rows, :columns]
        stored[name], stored[name + suffix] = (stored[name] / spread).to(torch.float8_e4m3fn), scales
        if block is None:
            stored |= {name + suffix: scales.squeeze(), name.replace("weight", "activation_scale"): torch.ones(())}
        floats[name] = stored[name].float() * spread
    save_file(stored, folder / "model.safetensors")
    save_file(floats, (twin := copy_model(tmp_path / "twin", families[family])) / "model.safetensors", {"format": "pt"})
    runtime = opened(shared, "fp8")
    assert runtime.facts.notes == ()
    assert mean_difference(scores(runtime, IDS), models.transformers_logprobs(twin, IDS)) < 0.001

    del stored[name + suffix]
    save_file(stored, copy_model(tmp_path / "models" / "cut", folder) / "model.safetensors")
    with pytest.raises(BadFileError, match=f"lack {name}_scale"):
        opened(shared, "cut")


def test_mxfp4_in_a_chat_and_in_training(shared, families, tmp_path):
    folder = copy_model(tmp_path / "models" / "m", families["gpt_oss"], quantization_config={"quant_method": "mxfp4"})
    stored, chance = load_torch(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in stored if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        shape = experts, outputs, inputs // 32
        stored[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=chance, dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.randint(119, 122, shape, generator=chance, dtype=torch.uint8)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    model = reference(folder).float()
    assert mean_difference(scores(opened(shared, "m"), IDS), models.transformers_logprobs(model, IDS)) < 0.001
    assert_has_transformers_gradient(for_training(shared, "m"), model)


@pytest.mark.parametrize("kind", sorted({*WRAPPERS, *WRAPPER_TYPES}))
def test_a_vision_model_runs_on_text_and_its_lora_too(shared, kind, tmp_path):
    model = random_vision_model(shared.settings.model_dirs[0] / kind, kind)
    runtime = opened(shared, kind)
    assert runtime.facts.notes == ()
    assert mean_difference(scores(runtime, IDS), models.transformers_logprobs(model, IDS)) < 0.001
    own = for_training(shared, kind)
    assert any(re.search("vision|visual", name) for name, _ in own.named_parameters()) == (kind not in WRAPPER_TYPES)
    assert_has_transformers_gradient(own, model)
    assert_lora_matches(runtime, tmp_path / "lora", with_lora(model, tmp_path / "lora"))
