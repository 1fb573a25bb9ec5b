"""Models that are not all in one memory: accelerate's placement, flexgen, and running out."""

import os
import shutil
import sys
from dataclasses import replace

import numpy as np
import openai
import psutil
import pytest
import torch
from safetensors.numpy import load_file

from loadstone.engine.runtime import Span
from loadstone.errors import LoadError
from loadstone.runtimes.flexgen import reading as flexgen_reading
from loadstone.runtimes.flexgen.compression import compress, expand, padded_count
from loadstone.shared import SharedState
from loadstone.units import GIB, MIB
from tests.support import models
from tests.support.client import assert_matches, complete, error_of, is_running, say, wait_until
from tests.support.data import DATA, TINY_LLAMA, TOKENS, copy_model, expected, mean_difference, read_json
from tests.support.models import GREETING
from tests.support.planning import plan
from tests.support.runtimes import opened, scores

PLAIN, SOFTENED = expected("llama-fp16"), read_json(DATA / "softprompts" / "expected.json")
ALL_ON_DISK = "0 0 0 0 0 0"


def least(shared, name, loader, **options):
    """A cap that is one byte short."""
    memory = plan(shared, name, loader, options=options | {"context_length": 512}).memory
    return f"{(memory.at('cpu').total - 1) / 1024:.3f}KiB"


def offload_files(home):
    return [*(home / "data" / "cache" / "offload").rglob("*")]


def test_disk_offload_computes_what_transformers_did(server, shared):
    cap = least(shared, "llama-fp16", "fp16", device="cpu")
    info = server.load("llama-fp16", loader="fp16", device="cpu", context_length=512, cpu_memory=cap, disk=True)
    assert (info["device"], info["plan"][-1]["holds"]) == ("CPU and disk", "layer 2")
    assert_matches(server, PLAIN, 0.01)
    assert_matches(server, SOFTENED, 0.01, soft_prompt="peft")

    # Each refusal comes before the current model goes.
    for args, words in (
        ({"loader": "flexgen", "percent": [60, 60, 100, 0, 100, 0]}, "at most 100%"),
        ({"loader": "fp16", "cpu_memory": "1MiB"}, "one block"),
        ({"loader": "flexgen", "disk_cache_dir": "/"}, "only on the command line"),
    ):
        assert words in error_of(server.try_load("llama-fp16", **args))
    assert server.info()["worker_pid"] == info["worker_pid"]
    asked = {"model_name": "llama-fp16", "args": {"loader": "fp16", "cpu_memory": "1MiB"}}
    assert server.http.post("/v1/internal/model/plan", json=asked).json()["fits"] is False


def test_on_disk_tied_weights_stay_tied_and_a_pickle_is_copied(shared):
    folder = models.random_model(shared.settings.model_dirs[0] / "tied", "llama", tie_word_embeddings=True)
    wanted = models.transformers_logprobs(folder, TOKENS[:20])
    torch.save(
        {k: torch.tensor(v) for k, v in load_file(folder / "model.safetensors").items()}, folder / "pytorch_model.bin"
    )
    (folder / "model.safetensors").unlink()
    cap = least(shared, "tied", "fp32", device="cpu")
    for runtime in (
        opened(shared, "tied", "fp32", context_length=512, cpu_memory=cap, disk=True),
        opened(shared, "tied", "flexgen", percent=ALL_ON_DISK),
    ):
        assert runtime._model.lm_head.weight is runtime._model.get_input_embeddings().weight
        assert mean_difference(scores(runtime, TOKENS[:20]), wanted) < 1e-4
    # accelerate's copies alone: flexgen reads the pickle where it is.
    assert {path.suffix for path in offload_files(shared.settings.data_dir.parent) if "weight" in path.name} == {
        ".safetensors"
    }
    assert "converted" not in {path.name for path in offload_files(shared.settings.data_dir.parent)}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", {}),
        ("gemma2", {"head_dim": 32, "sliding_window": 8}),
        ("mixtral", {"num_local_experts": 4}),
        ("gpt_neox", {}),
        ("bloom", {}),
        ("mamba", {"state_size": 8, "intermediate_size": ...}),
    ],
)
def test_flexgen_streams_any_decoder(shared, kind, settings):
    folder = models.random_model(shared.settings.model_dirs[0] / kind, kind, **settings)
    runtime = opened(shared, kind, "flexgen", percent="0 40 0 0 0 0")
    extra = {"experts_implementation": "eager"} if kind == "mixtral" else {}
    assert (
        mean_difference(scores(runtime, TOKENS[:24]), models.transformers_logprobs(folder, TOKENS[:24], **extra)) < 1e-3
    )


@pytest.mark.parametrize("cached", [True, False])
def test_one_pass_over_the_weights_serves_every_request(shared, monkeypatch, cached):
    runtime, asked = opened(shared, "llama-fp16", "flexgen", percent=ALL_ON_DISK), []
    monkeypatch.setattr(flexgen_reading, "_is_cached", lambda extents: asked.append(len(extents)) or cached)
    assert mean_difference(scores(runtime, PLAIN["prompt_ids"]), PLAIN["prompt_logprobs"]) < 0.01
    assert bool(runtime._weights._reader._buffers) == (not cached and sys.platform == "linux")

    spans = [Span(number, 0, TOKENS[number : 2 * number + 5], 1) for number in range(1, 13)]
    runtime._weights._ahead[1].result()
    asked.clear()
    together = runtime.run(spans)
    runtime._weights._ahead[1].result()
    assert asked == [9, 9]  # the tensors of two blocks
    for span, logits in zip(spans, together, strict=True):
        runtime.truncate(span.sequence, 0)
        assert runtime.run([span])[0].tolist() == logits.tolist()


@pytest.mark.parametrize("shape", [(64, 6), (200, 34), (3, 70, 8), (1024, 1030)])
def test_compression_follows_flexgens_formula(shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    weight[..., 0] = 0.25  # a group with no range
    found = expand(compress(weight), torch.empty(padded_count(weight.shape)), weight.shape)
    for own, group in zip(found.split(64, -2), weight.split(64, -2), strict=True):
        low, high = group.amin(-2, keepdim=True), group.amax(-2, keepdim=True)
        factor = 15 / (high - low).clamp(min=1e-20)
        assert ((own - (((group - low) * factor).round() / factor + low)).abs() > 1e-4).float().mean() < 1e-3


def test_compressed_weights_are_what_is_streamed(shared):
    from transformers import AutoModelForCausalLM

    reference = AutoModelForCausalLM.from_pretrained(TINY_LLAMA, dtype="float32")
    for weight in (one for one in reference.model.layers.parameters() if one.ndim == 2):
        groups = weight.data.view(-1, 64, weight.shape[1])
        low, step = groups.amin(1, keepdim=True), (groups.amax(1, keepdim=True) - groups.amin(1, keepdim=True)) / 15
        groups.copy_(((groups - low) / step).round() * step + low)
    runtime = opened(shared, "llama-fp16", "flexgen", percent="0 50 0 100 0 100", compress_weight=True, dtype="fp32")
    ids = PLAIN["prompt_ids"]
    assert mean_difference(scores(runtime, ids), models.transformers_logprobs(reference, ids)) < 0.003
    assert [path.name for path in offload_files(shared.settings.data_dir.parent) if path.is_file()] == ["compressed"]


def test_flexgens_own_folders(shared):
    root = shared.settings.model_dirs[0]
    original = models.random_model(root / "OPT-tiny", "opt", dtype="float16", ffn_dim=512, word_embed_proj_dim=128)
    wanted, converted = models.transformers_logprobs(original, TOKENS[:20]), root / "opt-tiny-np"
    converted.mkdir()
    for name, values in load_file(original / "model.safetensors").items():
        name = name.removeprefix("model.").replace("decoder.final_layer_norm", "decoder.layer_norm")
        with (converted / name).open("wb") as file:
            np.save(file, np.asfortranarray(values) if "fc2" in name else values)
    (original / "model.safetensors").unlink()
    for runtime in (
        opened(shared, "opt-tiny-np", "flexgen", percent=ALL_ON_DISK),
        opened(shared, "opt-tiny-np", "auto"),
    ):
        assert mean_difference(scores(runtime, TOKENS[:20]), wanted) < 0.01

    shutil.rmtree(original)
    with pytest.raises(LoadError, match="need a base model"):
        plan(shared, "opt-tiny-np")
    os.truncate(converted / "decoder.layers.1.fc1.weight", 1000)
    assert "decoder.layers.1.fc1.weight" in shared.catalog.get("opt-tiny-np").problem
    (converted / "decoder.embed_positions.weight").unlink()
    assert "decoder.embed_positions.weight. Convert" in shared.catalog.get("opt-tiny-np").problem


@pytest.mark.parametrize(("precision", "kind", "tolerance"), [("8bit", "Q8_0", 0.015), ("4bit", "Q4_0", 0.15)])
def test_weights_rounded_for_llama_cpp(server, precision, kind, tolerance):
    copy_model(server.models / precision)
    assert f"{kind} and rounded" in server.load(precision, precision=precision)["route"]
    assert_matches(server, PLAIN | {"greedy_margins": None}, tolerance)


def test_offload_files_go_however_the_model_ends(start_server, tmp_path):
    flags = "--flexgen", "--percent", *ALL_ON_DISK.split(), "--pin-weight", "No", "--bf16", "--cpu", "--disk"
    server = start_server("--model=greeter", *flags)
    assert (say(server), server.info()["route"]) == (
        GREETING,
        f"FlexGen's policy, bfloat16, percent {ALL_ON_DISK}",
    )
    assert len(offload_files(tmp_path)) > 2
    psutil.Process(server.info()["worker_pid"]).kill()
    wait_until(lambda: not offload_files(tmp_path), 5)

    assert say(server) == GREETING
    folder, pid = offload_files(tmp_path)[0], server.info()["worker_pid"]
    left = shutil.copytree(folder, folder.with_name(f"{folder.name}0"))  # as a power cut would leave it
    (own := folder.with_name("the user's own")).mkdir()
    server.kill()
    wait_until(lambda: not is_running(pid) and not folder.exists(), 5)
    assert left.exists()
    start_server("--model=llama.gguf")
    assert offload_files(tmp_path) == [own]


def test_a_folder_that_cannot_be_written_costs_no_model(app_settings, tmp_path):
    (tmp_path / "file").touch()
    shared = SharedState(replace(app_settings, disk_cache_dir=tmp_path / "file" / "cache"))
    try:
        before = shared.models.load("llama.gguf")
        with pytest.raises(LoadError, match="Offload files cannot be written"):
            shared.models.load("llama-fp16", "flexgen")
        assert (shared.models.current, before.failure) == (before, None)
    finally:
        shared.close()


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's memory")
@pytest.mark.cold_start
def test_running_out_of_memory_brings_one_smaller_plan(start_server):
    server = start_server("--cpu", "--no-spare-worker")  # a spare would keep the limit that it started with
    shape = {"num_attention_heads": 64, "num_key_value_heads": 64, "head_dim": 512, "max_position_embeddings": 8192}
    models.random_model(server.models / "wide", "llama", dtype="float16", **shape)  # 256 KiB of cache a token
    # The planner does not know of this limit, which workers inherit.
    psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_DATA, (7 * GIB // 4, psutil.RLIM_INFINITY))
    info = server.load("wide")
    assert (info["context_length"], info["notes"][0][:34]) == (5120, "Memory ran out with the first plan")
    assert complete(server, "Hi", max_tokens=1).usage.completion_tokens == 1
    server.load("llama.gguf")
    problem = error_of(server.try_load("wide", context_length=8192))
    assert "no smaller plan" in problem
    assert "llama.gguf is loaded again" in problem

    psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_DATA, (psutil.RLIM_INFINITY,) * 2)
    worker = psutil.Process(server.load("wide", loader="fp32")["worker_pid"])
    worker.rlimit(psutil.RLIMIT_DATA, (worker.memory_info().data + 60 * MIB, psutil.RLIM_INFINITY))
    with pytest.raises(openai.APIError, match=r"ran out of memory.*with a smaller plan"):
        complete(server, [5] * 2000)
    assert complete(server, "Hi", max_tokens=1).usage.completion_tokens == 1
    assert (server.info()["context_length"], server.info()["notes"][0][:14]) == (5120, "Memory ran out")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("llama-fp16", {"loader": "fp16", "gpu_layers": 1}, 0.01),
        ("llama-fp16", {"loader": "8bit", "gpu_layers": 1}, 0.05),
        ("llama-fp16", {"loader": "flexgen", "percent": "30 30 50 0 0 100"}, 0.01),
        ("llama-fp16", {"loader": "flexgen", "percent": "0 100 0 100 0 0", "pin_weight": False}, 0.01),
        ("llama-fp16", {"loader": "flexgen", "percent": "30 30 100 0 100 0", "compress_weight": True}, 0.12),
        ("llama-gptq-4bit-g32", {"loader": "gptq", "gpu_layers": 1}, 0.03),
        ("llama-gptq-4bit-g32", {"loader": "fp16", "gpu_layers": 1}, 0.01),
    ],
)
def test_part_on_a_gpu(server, name, options, tolerance):
    copy_model(server.models / (own := f"copy-{len([*server.models.iterdir()])}"), TINY_LLAMA.with_name(name))
    info = server.load(own, **options)
    assert not info["device"].startswith("CPU")
    assert "and RAM" in info["device"]
    assert info["plan"][0]["used"] > MIB
    assert_matches(server, expected(name) | {"greedy_margins": None}, tolerance)
    texts = [choice.text for choice in complete(server, [PLAIN["prompt"]] * 3, max_tokens=4).choices]
    assert texts == [complete(server, PLAIN["prompt"], max_tokens=4).choices[0].text] * 3
