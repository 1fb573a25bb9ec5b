"""The PyTorch runtimes with their weights in each kind of place, against transformers on the CPU."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from loadstone.engine.runtime import Span
from loadstone.engine.tokenizers.huggingface import TokenizerFiles
from loadstone.formats.checkpoint import describe_checkpoint
from loadstone.formats.weights import list_tensors
from loadstone.runtimes.configs import TorchConfig
from loadstone.runtimes.placement import Percentages, Placement, Policy
from loadstone.runtimes.torch.runtime import TorchRuntime
from tests.support.data import CHECKPOINTS, DEVICES, TINY_LLAMA, TOKENS, expected, mean_difference, read_json
from tests.support.models import random_model, transformers_logprobs

pytest.importorskip("accelerate", reason="transformers needs accelerate to place a model")

IDS = expected("llama-fp16")["prompt_ids"]


def main_place(device):
    return 0 if device == "gpu" else "cpu"


def opened(folder, device, dtype="float32", blocks=(), kind=TorchRuntime, **more):
    (file,) = folder.glob("*.safetensors")
    config = TorchConfig(
        folder=folder,
        entry_file=file,
        checkpoint=describe_checkpoint(read_json(folder / "config.json"), list_tensors([file]), []),
        strict=False,
        tokenizer=TokenizerFiles(folder, folder / "tokenizer.json"),
        context_length=512,
        threads=torch.get_num_threads(),
        dtype=dtype,
        cpu_dtype=dtype,
        device=device,
        expected_gpu=None,
        trust_remote_code=False,
        placement=Placement(main_place(device), blocks),
        **more,
    )
    runtime = kind(config, lambda *_: None)
    assert (runtime.facts.device == "CPU") == (device == "cpu")
    return runtime


def assert_computes(runtime, tokens, wanted, tolerance, opening=None):
    """Two sequences in each step, whose last tokens come singly. `opening` embeds the second one's first four."""
    found = [], []
    for start, end in pairwise([0, 4, *range(len(tokens) - 3, len(tokens) + 1)]):
        second = opening if start == 0 and opening is not None else tokens[start:end]
        spans = [Span(0, start, tokens[start:end], end - start), Span(1, start, second, end - start)]
        for own, logits in zip(found, runtime.run(spans), strict=True):
            own.append(logits)
    for own in found:
        logprobs = torch.tensor(np.concatenate(own)).log_softmax(-1)
        assert mean_difference(logprobs[range(len(tokens) - 1), tokens[1:]].tolist(), wanted) < tolerance


def assert_matches_transformers(runtime, folder, tokens, tolerance):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", attn_implementation="eager")
    opening = model.get_input_embeddings()(torch.tensor(tokens[:4])).detach().numpy()
    assert_computes(runtime, tokens, transformers_logprobs(model, tokens), tolerance, opening)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 0.001), ("float16", 0.01), ("bfloat16", 0.06)])
def test_each_precision(device, dtype, tolerance):
    assert_matches_transformers(opened(TINY_LLAMA, device, dtype), TINY_LLAMA, IDS, tolerance)


@pytest.mark.parametrize("device", DEVICES)
def test_an_architecture_that_keeps_transformers_own_cache(tmp_path, device):
    runtime = opened(random_model(tmp_path, "gemma2", head_dim=32, sliding_window=16), device)
    assert runtime.facts.checkpoint_bytes
    assert_matches_transformers(runtime, tmp_path, TOKENS[:40], 0.001)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["llama-gptq-4bit-g32", "llama-awq-gemm"])
def test_packed_weights_that_are_unpacked(device, name):
    reference = expected(name)
    assert_computes(opened(CHECKPOINTS / name, device), reference["prompt_ids"], reference["prompt_logprobs"], 0.01)


@pytest.mark.parametrize(
    ("device", "place"),
    [("cpu", "disk"), *(pytest.param("gpu", place, marks=pytest.mark.gpu) for place in ("cpu", "disk"))],
)
def test_a_block_that_is_offloaded(tmp_path, device, place):
    runtime = opened(TINY_LLAMA, device, "float16", (main_place(device), place), scratch=tmp_path)
    assert_matches_transformers(runtime, TINY_LLAMA, IDS, 0.01)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("weights", "cache", "compressed"),
    [((30, 30), (50, 0), False), ((0, 100), (0, 100), False), ((30, 30), (100, 0), True)],
)
def test_flexgens_policies(tmp_path, device, weights, cache, compressed):
    pytest.importorskip("greenlet")
    from loadstone.runtimes.flexgen.runtime import FlexgenRuntime

    on_gpu = device == "gpu"
    shares = [Percentages(gpu, cpu) if on_gpu else Percentages(0, gpu + cpu) for gpu, cpu in (weights, cache)]
    policy = Policy(*shares, activations="cpu", pinned=on_gpu, compressed=compressed)
    runtime = opened(TINY_LLAMA, device, "float16", kind=FlexgenRuntime, policy=policy, scratch=tmp_path)
    assert_matches_transformers(runtime, TINY_LLAMA, IDS, 0.12 if compressed else 0.01)
