"""RWKV in its three forms, and chats that go on from a recurrent state."""

import runpy
import shutil
from importlib import resources

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rwkv.rwkv_tokenizer import TRIE_TOKENIZER

from loadstone.engine.tokenizers.rwkv_world import WorldTokenizer
from tests.support import models
from tests.support.client import HELLO, chat, complete, error_of, prompt_logprobs
from tests.support.data import DEVICES, TINY_LLAMA, TOKENS, mean_difference
from tests.support.recurrent import write_mamba_gguf, write_rwkv
from tests.support.soft_prompts import write_kobold
from tests.support.tools import assert_keeps_to_a_schema


def package_logprobs(path, version, monkeypatch):
    for variable in {"RWKV_V7_ON": str(int(version == 7)), "RWKV_JIT_ON": "0", "RWKV_CUDA_ON": "0"}.items():
        monkeypatch.setenv(*variable)
    model = runpy.run_module("rwkv.model")["RWKV"](str(path.with_suffix("")), "cpu fp32")
    logprobs = model.forward(TOKENS[:-1], None, True)[0].log_softmax(-1)
    return logprobs[range(len(TOKENS) - 1), TOKENS[1:]].tolist()


def assert_goes_on_from_its_state(server, wanted, tolerance):
    """`wanted` are the log-probabilities of TOKENS."""
    assert mean_difference(prompt_logprobs(server, TOKENS), wanted) < tolerance
    complete(server, TOKENS[:60], max_tokens=9)
    for length, least_cached in ((100, 50), (100, 90), (140, 100), (30, 0)):
        reply = complete(server, TOKENS[:length], max_tokens=1, logprobs=0, logit_bias={TOKENS[length]: 100})
        assert reply.usage.prompt_tokens_details.cached_tokens >= least_cached
        assert reply.choices[0].logprobs.token_logprobs[0] == pytest.approx(wanted[length - 1], abs=3 * tolerance)
    first = chat(server, max_tokens=12)
    second = chat(
        server, [*HELLO, {"role": "assistant", "content": first.choices[0].message.content}, *HELLO], max_tokens=1
    )
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 6


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("version", [4, 5, 6, 7])
def test_a_raw_checkpoint_computes_what_the_package_does(server, version, device, monkeypatch):
    path = write_rwkv(server.models / f"model-{version}.pth", version)
    wanted, tolerance = package_logprobs(path, version, monkeypatch), 0.001 if device == "cpu" else 0.03
    info = server.load(path.name, device=device)
    assert (info["runtime"], info["route"][:6]) == ("rwkv", f"RWKV {version}")
    assert_goes_on_from_its_state(server, wanted, tolerance)
    assert_keeps_to_a_schema(server)

    first_ids = prompt_logprobs(server, [*range(8)])  # which the rows borrow, and must give back
    write_kobold(server.home / "softprompts" / "rows.zip", torch.load(path)["emb.weight"][TOKENS[:8]].float().numpy())
    assert mean_difference(prompt_logprobs(server, TOKENS[8:], soft_prompt="rows"), wanted[8:]) < max(0.005, tolerance)
    assert mean_difference(prompt_logprobs(server, [*range(8)]), first_ids) < 1e-6


def test_a_pile_model_needs_its_tokenizer_and_takes_a_strategy(start_server, hub, tmp_path):
    write_rwkv(tmp_path / "models" / "pile.pth", 4, rows=50277)
    server = start_server("--rwkv-strategy=cpu fp32 *1->CPU bf16")
    assert "needs 20B_tokenizer.json beside it" in error_of(server.try_load("pile.pth"))
    hub.publish("EleutherAI/gpt-neox-20b", TINY_LLAMA)
    assert server.load("pile.pth")["route"] == "RWKV 4, cpu fp32 *1 -> cpu bf16"
    assert complete(server, "<|im_start|>", max_tokens=1).usage.prompt_tokens == 1
    shutil.rmtree(tmp_path / "data" / "borrowed")
    hub.repositories.clear()
    shutil.copy(TINY_LLAMA / "tokenizer.json", server.models / "20B_tokenizer.json")
    assert "Write it like" in error_of(server.try_load("pile.pth", rwkv_strategy="fast"))


@pytest.fixture(scope="module")
def world_tokenizers():
    return WorldTokenizer(), TRIE_TOKENIZER(resources.files("rwkv") / "rwkv_vocab_v20230424.txt")


@given(st.text() | st.lists(st.sampled_from(["the", " ", "\n", "User", ":", "日本", "ing", "'"])).map("".join))
def test_the_world_tokenizer_is_the_packages(world_tokenizers, text):
    ours, theirs = world_tokenizers
    assert ours.encode(text) == theirs.encode(text)
    assert b"".join(map(ours.piece, ours.encode(text))) == text.encode()


def test_a_transformers_rwkv_folder(server):
    folder = models.random_model(server.models / "folder", "rwkv", num_attention_heads=..., num_key_value_heads=...)
    server.load("folder")
    assert_goes_on_from_its_state(server, models.transformers_logprobs(folder, TOKENS), 0.001)


def test_a_recurrent_gguf(server):
    folder = models.random_model(server.home / "mamba", "mamba", state_size=8)
    write_mamba_gguf(server.models / "mamba.gguf", folder)
    server.load("mamba.gguf")
    assert_goes_on_from_its_state(server, models.transformers_logprobs(folder, TOKENS), 0.003)
