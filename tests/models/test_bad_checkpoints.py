"""Each fault gets a message that names the file and the cause, and the model in use stays usable."""

import os

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from tests.support import packing
from tests.support.client import error_of, say
from tests.support.data import CHECKPOINTS, copy_model, edit_json, read_json
from tests.support.models import GREETING

FILE, LAYER = "gptq_model-4bit-32g.safetensors", "model.layers.1.mlp.up_proj"


def tensors(**changes):
    """Of one layer, by suffix. None removes one."""

    def damage(folder):
        stored = load_file(folder / FILE) | {f"{LAYER}.{suffix}": values for suffix, values in changes.items()}
        packing.save({name: values for name, values in stored.items() if values is not None}, folder / FILE)

    return damage


def claims(**changes):
    return lambda folder: edit_json(folder / "quantize_config.json", **changes)


def as_float(folder):
    (folder / FILE).write_bytes((CHECKPOINTS / "llama-fp16" / "model.safetensors").read_bytes())


FAULTS = {
    "truncated": (lambda folder: os.truncate(folder / FILE, 99_999), FILE, "cut short"),
    "no-scales": (tensors(scales=None), FILE, f"lacks {LAYER}.scales"),
    "no-codes": (tensors(qweight=None), FILE, f"lacks {LAYER}.qweight"),
    "no-layer": (tensors(qweight=None, qzeros=None, scales=None, g_idx=None, bias=None), FILE, f"lack {LAYER}"),
    "odd-shape": (tensors(qzeros=np.zeros((3, 32), np.int32)), FILE, "no layout that Loadstone reads"),
    "bad-index": (tensors(g_idx=np.full(128, 9, np.int32)), FILE, "g_idx names groups"),
    "nan": (tensors(scales=np.full((4, 256), np.nan, np.float16)), FILE, "not all numbers"),
    "marlin-tensors": (tensors(B=np.zeros((8, 512), np.int32)), FILE, "Marlin"),
    "marlin-config": (claims(is_marlin_format=True), "quantize_config.json", "Marlin"),
    "bitblas": (claims(checkpoint_format="bitblas"), "quantize_config.json", "bitblas layout"),
    "hqq": (claims(quant_method="hqq"), "quantize_config.json", "hqq quantization"),
    "other-bits": (claims(bits=8), "quantize_config.json", "says 8 bits"),
    "other-groups": (claims(group_size=128), "quantize_config.json", "has groups of 32"),
    "other-method": (claims(quant_method="awq"), "quantize_config.json", "says awq"),
    "not-packed": (as_float, FILE, "has no packed layer"),
    "other-size": (
        lambda folder: edit_json(folder / "config.json", intermediate_size=512),
        FILE,
        "config.json calls for",
    ),
}


def assert_refused(server, name, *words, **options):
    server.load("greeter")
    message = error_of(server.try_load(name, **options))
    assert all(part in message for part in words), message
    assert say(server) == GREETING


@pytest.mark.parametrize(
    ("fault", "loader"), [*((fault, "auto") for fault in FAULTS), ("no-layer", "gptq"), ("other-size", "gptq")]
)
def test_a_fault(server, fault, loader):
    damage, *words = FAULTS[fault]
    damage(copy_model(server.models / f"{fault}-{loader}", CHECKPOINTS / "llama-gptq-4bit-g32"))
    assert_refused(server, f"{fault}-{loader}", *words, loader=loader)


def test_a_loader_for_other_weights_names_the_right_ones(server):
    assert_refused(server, "llama-awq-gemm", "does not open AWQ 4-bit", "awq or auto", loader="gptq")
    assert_refused(server, "llama-fp16", "does not open float weights", loader="awq")


def test_a_folder_of_tensors_is_checked_against_the_models_keys(server):
    folder = copy_model(server.models / "split", CHECKPOINTS / "llama-llm-awq-v2-per-tensor") / "tiny-w4-g64-awq-v2"
    torch.save({"model.other.weight": torch.ones(1)}, folder / "model.extra.weight.pt")
    assert_refused(server, "split", "model.extra.weight.pt does not hold")
    (folder / "model.extra.weight.pt").rename(folder / "model.other.weight.pt")
    assert_refused(server, "split", "no place for these tensors: model.other.weight")
    for name in ("other", "norm"):
        (folder / f"model.{name}.weight.pt").unlink()
    assert_refused(server, "split", "tiny-w4-g64-awq-v2 lack model.norm.weight")


def test_a_quantization_config_as_people_save_it(server):
    folder = copy_model(server.models / "spelled", CHECKPOINTS / "llama-awq-gemv")
    config = read_json(folder / "config.json")
    edit_json(folder / "config.json", quantization_config=config["quantization_config"] | {"version": "GEMV"})
    (folder / "quant_config.json").write_text('{"w_bit": "4",\r\n"q_group_size": 64.0, "version": "GEMV"}', "utf-8-sig")
    assert "Q4_1" in server.load("spelled")["route"]
