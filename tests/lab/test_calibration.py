"""`loadstone calibrate`, against plain passes of transformers, and the 8-bit cache that uses it."""

import os
import shutil
from collections import defaultdict

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.pytorch_utils import Conv1D

from loadstone.engine.runtime import Span
from loadstone.errors import LoadstoneError
from loadstone.lab.sources import context_for, layerwise_config
from loadstone.lab.texts import plan_draw
from loadstone.lab.workers.layer_walk import LayerWalk
from loadstone.models.loaders.calibrated import weights_fingerprint
from loadstone.runtimes.opening import open_runtime
from loadstone.tasks import Task
from tests.support import models
from tests.support.data import DATA, DEVICES, TOKENS, copy_model, edit_json
from tests.support.lab import CORPUS
from tests.support.planning import plan

FEW = {"samples": 3, "length": 40}
FAMILIES = {
    "llama": {},
    "gemma3_text": {"head_dim": 64, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "bloom": {"num_key_value_heads": ..., "intermediate_size": ...},
    "gpt2": {"num_key_value_heads": ..., "intermediate_size": ...},
    "mamba": {"num_key_value_heads": ..., "num_attention_heads": ...},
}


def calibrate(shared, name, **options):
    return shared.lab.calibrations.run(name, CORPUS, FEW | options, Task("Calibrating"))


def stats(shared, name, kind):
    return torch.load(shared.lab.calibrations.folder(name) / f"{kind}_stats.pth", weights_only=True)


@torch.no_grad()
def plainly(folder, samples, starts):
    """Every row that goes into or out of each module, and every key and value."""
    model, seen = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        defaultdict(lambda: defaultdict(list)),
    )
    for path, module in model.named_modules():
        is_linear = isinstance(module, torch.nn.Linear | Conv1D) and path != "lm_head"

        def keep(_, inputs, output, path=path, is_linear=is_linear):
            for kind, tensor in {"outputs": output, **({"inputs": inputs[0]} if is_linear else {})}.items():
                seen[kind][path].append(tensor.flatten(0, -2))

        if is_linear or type(module).__name__.endswith("Norm"):
            module.register_forward_hook(keep)
    for tokens, start in zip(samples, starts, strict=True):
        more = {"position_ids": torch.arange(start, start + len(tokens))[None]} if start else {}
        if model.config.model_type != "mamba":
            more["cache"] = DynamicCache()  # with no config, it has no sliding window to drop keys
        model(torch.tensor([tokens]), **more)
        for number, layer in enumerate(getattr(more.get("cache"), "layers", ())):
            seen["key"][number].append(layer.keys[0].transpose(0, 1))
            seen["value"][number].append(layer.values[0].transpose(0, 1))
    return seen


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_statistics_are_those_of_whole_passes(shared, family, device):
    folder = models.random_model(shared.settings.model_dirs[0] / "m", family, **FAMILIES[family])
    result, context = calibrate(shared, "m", device=device), context_for(shared.models, "m", {}, Task("Drawing"))
    seen = plainly(folder, shared.lab.texts.samples(context, plan_draw(context, CORPUS, FEW)), result.first_positions)
    assert any(result.first_positions) == (family in ("llama", "gemma3_text"))
    for kind in ("inputs", "outputs", "key", "value"):
        found, is_cache = stats(shared, "m", kind), kind in ("key", "value")
        assert [*found] == (["max", "min", "absmax"] if is_cache else ["max", "min", "mean", "absmax", "absmean"])
        paths = [result.layers[number].path for number in seen[kind]] if is_cache else [*seen[kind]]
        assert ([*found["max"]], bool(paths)) == (paths, not (is_cache and family == "mamba"))
        for path, calls in zip(paths, seen[kind].values(), strict=True):
            rows = torch.cat(calls)
            wanted = {"max": rows.amax(0), "min": rows.amin(0), "absmax": rows.abs().amax(0)}
            wanted |= {"mean": rows.mean(0), "absmean": rows.abs().mean(0)}
            for what, table in found.items():
                torch.testing.assert_close(table[path], wanted[what].half(), atol=0.01, rtol=0.01)


def test_only_one_layer_has_its_weights_at_a_time(shared, tmp_path):
    runtime_config = layerwise_config(context_for(shared.models, "llama-fp16", {"device": "cpu"}, Task("Walking")))
    walk, held = LayerWalk(runtime_config, torch.device("cpu"), tmp_path, lambda *_: None), []
    layers = walk.model.model.layers

    def look(*_):
        held.append([layer.mlp.up_proj.weight.untyped_storage().nbytes() > 100 for layer in layers])

    for layer in layers:
        layer.mlp.register_forward_hook(look)
    walk.run([TOKENS[:9], TOKENS[9:18]], [0, 0], dict, lambda *_: None)
    assert held == [[True, False]] * 2 + [[False, True]] * 2


def test_the_scales_are_exported_for_each_rank_in_either_form(shared):
    folder = shared.lab.calibrations.folder("llama-fp16")

    def exported(rank):
        return np.fromfile(folder / f"layers.1.past_kv_scale.{rank}.weight", np.float32)

    calibrate(shared, "llama-fp16", num_tp=2)
    keys, values = (
        {what: table["model.layers.1"].numpy() for what, table in stats(shared, "llama-fp16", kind).items()}
        for kind in ("key", "value")
    )
    ends = [(one["max"][1].max(), one["min"][1].min()) for one in (keys, values)]
    assert exported(1).tolist() == [figure for high, low in ends for figure in ((high - low) / 255, (high + low) / 2)]
    with pytest.raises(LoadstoneError, match="num_tp may be 1, 2"):
        calibrate(shared, "llama-fp16", num_tp=3)
    assert len(exported(1)) == 4  # the last calibration stands
    calibrate(shared, "llama-fp16", kv_sym="on", kv_bits=4)
    assert exported(0).tolist() == [one["absmax"].max() / 7 for one in (keys, values)]
    assert (os.listdir(folder.parent), len([*folder.glob("*.weight")])) == ([folder.name], 2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["llama-fp16", "llama-gptq-4bit-g32"])
def test_the_8_bit_cache_takes_half_of_fp16_and_gives_nearly_the_same_scores(shared, name, device):
    calibrate(shared, name, samples=16, length=128)
    outcomes = []
    for switch in ("off", "on"):
        load_plan = plan(shared, name, "fp16", options={"cache_8bit": switch, "device": device})
        runtime, vocabulary = open_runtime(load_plan.runtime_config, lambda *_: None)
        tokens = vocabulary.encode(CORPUS.documents[0][-2000:])[:130]
        logits = runtime.run([Span(0, 0, tokens[:128], 128)])
        runtime.restore(1, snapshot := runtime.snapshot(0))
        logits += runtime.run([Span(1, 128, tokens[128:], 2)])
        runtime.truncate(1, 0)
        runtime.set_prefix(1, runtime.get_prefix(0, 128))  # a deep prefix goes into such a cache as codes
        assert np.allclose(runtime.run([Span(1, 128, tokens[128:], 2)])[0], logits[-1], atol=0.05)
        planned = sum(share.cache for share in load_plan.memory.shares)
        outcomes.append((torch.tensor(np.concatenate(logits)).log_softmax(-1), snapshot.nbytes, planned))
    (whole, *sizes), (rounded, *halves) = outcomes
    divergences = (whole.exp() * (whole - rounded)).sum(-1)
    assert (sizes, 0 < divergences.mean() < 0.002, divergences[-1] < 0.01) == (
        [2 * half for half in halves],
        True,
        True,
    )


def test_the_cache_needs_a_calibration_of_these_very_weights(shared):
    copy_model(shared.settings.model_dirs[0] / "tiny")

    def refused(words):
        with pytest.raises(LoadstoneError, match=words):
            open_runtime(plan(shared, "tiny", "fp32", options={"cache_8bit": "on"}).runtime_config, lambda *_: None)

    refused("needs the ranges")
    (kept := shared.lab.calibrations.folder("tiny")).mkdir(parents=True)
    shutil.copy(DATA / "stored" / "calibration-v1.json", kept / "calibration.json")
    assert [layer.path for layer in shared.lab.calibrations.find("tiny").layers] == ["model.layers.0", "model.layers.1"]
    refused("have changed since")
    edit_json(kept / "calibration.json", stamp=weights_fingerprint(shared.catalog.get("tiny")))
    refused("is damaged")
