"""When a model is repacked and when it goes to torch, and the cache of repacked files."""

import shutil
from dataclasses import replace

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from loadstone.hardware import Hardware
from loadstone.settings import Limits
from loadstone.units import GIB
from tests.support.data import CHECKPOINTS, copy_model, edit_json
from tests.support.planning import plan, prepare


@pytest.mark.parametrize(
    "config",
    [
        {"hidden_act": "relu"},
        {"a_new_trick": 1},
        {"rope_scaling": {"rope_type": "proportional"}},
        {"rope_scaling": {"rope_type": "yarn", "factor": 2.0, "mscale": 0.7}},
        {"partial_rotary_factor": 0.5},
        {"model_type": "olmo"},
    ],
)
def test_what_the_mapping_does_not_know_is_left_to_the_converter_and_its_check(shared, tmp_path, config):
    copy_model(tmp_path / "models" / "m", **config)
    assert [conversion.backend for conversion in plan(shared, "m").conversions] == ["converter"]
    without = plan(shared, "m", unavailable={"converter": "It is still installing."})
    assert (without.runtime, without.reason.endswith("It is still installing.")) == ("torch", True)


def test_without_llama_cpp_it_uses_torch_and_says_why(shared):
    route = prepare(shared, "llama-fp16", unavailable={"ggml": "It is still installing."})
    assert (route.runtime, route.reason.endswith("It is still installing.")) == ("torch", True)


def test_without_the_disk_space_it_uses_torch_and_says_why(shared, monkeypatch, tmp_path):
    full = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    route = prepare(shared, "llama-fp16")
    assert route.runtime == "torch"
    assert "of disk space" in route.reason


def test_the_cache_follows_the_source_which_is_never_touched(shared, tmp_path):
    folder = copy_model(tmp_path / "models" / "m")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    first = prepare(shared, "m").runtime_config.path
    written = first.stat().st_ino
    assert prepare(shared, "m").runtime_config.path.stat().st_ino == written
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    edit_json(folder / "config.json", rope_theta=5.0)
    assert prepare(shared, "m").runtime_config.path != first


def test_the_cache_drops_what_was_used_longest_ago(shared, tmp_path):
    settings = replace(shared.settings, limits=Limits(repack_cache_bytes=2_000_000))  # two fit
    for name in "abc":
        copy_model(tmp_path / "models" / name)
    paths = {name: prepare(shared, name, settings=settings).runtime_config.path for name in "abac"}
    assert set(paths["a"].parent.iterdir()) == {paths["a"], paths["c"]}


@pytest.mark.parametrize(
    ("peak", "fast_bf16", "kind"), [(1.0, False, "F16"), (1e6, False, "BF16"), (1.0, True, "BF16")]
)
def test_bfloat16_goes_to_the_faster_type_that_holds_it(shared, tmp_path, peak, fast_bf16, kind):
    weights = copy_model(tmp_path / "models" / "m") / "model.safetensors"
    state = {name: tensor.to(torch.bfloat16) for name, tensor in load_file(weights).items()}
    state["lm_head.weight"][0, 0] = peak
    save_file(state, weights)
    route = prepare(shared, "m", hardware=Hardware(2, 8 * GIB, 8 * GIB, fast_bf16=fast_bf16))
    head = next(
        tensor for tensor in gguf.GGUFReader(route.runtime_config.path).tensors if tensor.name == "output.weight"
    )
    assert head.tensor_type.name == kind
    assert gguf.dequantize(head.data, head.tensor_type) == pytest.approx(state["lm_head.weight"].float(), abs=3e-8)


def test_a_window_that_llama_cpp_lacks_matters_only_in_a_longer_context(shared, tmp_path):
    config = copy_model(tmp_path / "models" / "m", model_type="mistral", sliding_window=64) / "config.json"
    config.write_text(config.read_text().replace('"mlp_bias": false, ', ""))
    assert "Past 64 tokens" in prepare(shared, "m").reason
    assert prepare(shared, "m", options={"context_length": 64}).runtime == "ggml"


@pytest.mark.parametrize(
    ("name", "options", "layers", "tables"),
    [
        ("llama-gptq-4bit-g32", {}, "Q4_0", "Q8_0"),
        ("llama-gptq-4bit-g32", {"embeddings": "keep"}, "Q4_0", "F16"),
        ("llama-awq-gemm", {}, "Q4_1", "Q8_0"),
        ("llama-gptq-8bit-nogroup-bin", {}, "Q8_0", "F16"),
        ("llama-gptq-4bit-g64-actorder-asym", {}, "Q8_0", "Q8_0"),
    ],
)
def test_the_route_says_what_was_kept_and_what_was_rounded(shared, name, options, layers, tables):
    route = prepare(shared, name, options=options)
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(route.runtime_config.path).tensors}
    assert (kinds["blk.0.ffn_up.weight"], kinds["output.weight"]) == (layers, tables)
    assert f"repacked to {layers}" in route.summary
    assert ("rounded again" in route.summary) == ("actorder" in name)
    assert ("head rounded to Q8_0" in route.summary) == (tables == "Q8_0")


def test_with_neither_llama_cpp_nor_kernels_a_packed_model_is_unpacked(shared):
    route = prepare(shared, "llama-awq-gemv", unavailable={"ggml": "Not here.", "gptqmodel": "Still installing."})
    assert ("unpacked to float32" in route.summary, "Still installing." in route.notes[0]) == (True, True)


def test_only_a_layout_that_the_kernels_refuse_is_rewritten(shared):
    assert prepare(shared, "llama-awq-gemm", "awq").runtime_config.rewritten is None
    rewritten = load_file(prepare(shared, "llama-awq-gemv-fast", "awq").runtime_config.rewritten)
    by_autoawq = load_file(CHECKPOINTS / "llama-awq-gemm" / "model.safetensors")
    assert len(rewritten) == 14
    for name, words in rewritten.items():
        assert words.equal(by_autoawq[name.replace("standard", "qweight")])


def test_a_models_own_code_is_not_passed_over_once_it_is_trusted(shared, tmp_path):
    copy_model(tmp_path / "models" / "m", auto_map={"AutoModelForCausalLM": "own.Model"})
    assert prepare(shared, "m").runtime == "ggml"
    assert "code of its own" in prepare(shared, "m", settings=replace(shared.settings, trust_remote_code=True)).reason
