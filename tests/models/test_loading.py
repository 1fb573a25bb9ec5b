"""Loaders, switching and remembered options."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.numpy import load_file, save_file

from tests.support import models
from tests.support.client import assert_matches, chat, complete, error_of, is_running, pieces, say
from tests.support.data import DEVICES, TINY_LLAMA, copy_model, expected, mean_difference
from tests.support.models import GREETING


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "loader", "runtime", "tolerance"),
    [
        ("llama-fp16", "auto", "ggml", 0.015),
        ("llama-fp16", "fp16", "torch", 0.01),
        ("llama-fp16", "bf16", "torch", 0.03),
        ("gpt2-fp16", "auto", "ggml", 0.015),
        ("gpt2-fp16", "fp32", "torch", 0.01),
    ],
)
def test_a_checkpoint_matches_transformers(server, name, loader, runtime, tolerance, device):
    assert server.load(name, loader=loader, device=device)["runtime"] == runtime
    assert_matches(server, expected(name), tolerance)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("gemma2", {"head_dim": 32, "sliding_window": 16}), ("mamba", {"state_size": 8}), ("opt", {"ffn_dim": 64})],
)
def test_windows_and_recurrent_states_survive_going_back(server, model_type, settings):
    folder = models.random_model(server.models / model_type, model_type, **settings)
    server.load(model_type, loader="fp32")
    tokens = list(range(10, 160))
    wanted = models.transformers_logprobs(folder, tokens)
    for length in (140, 149, 30, 31, 145):
        reply = complete(server, tokens[:length], max_tokens=1, logprobs=0, logit_bias={tokens[length]: 100})
        assert mean_difference(reply.choices[0].logprobs.token_logprobs, [wanted[length - 1]]) < 1e-3


def test_options_are_remembered_for_their_own_model_alone(start_server):
    server = start_server()
    server.load("greeter", loader="llama.cpp", context_length=300, threads=1)
    other = server.load("llama-fp16")
    assert (other["loader"], other["options"], other["context_length"]) == ("auto", {}, 2048)
    server.kill()
    server.start()
    assert server.info()["model_name"] == "llama-fp16"
    again = server.load("greeter")
    assert (again["loader"], again["context_length"], again["options"]["threads"]) == ("llama.cpp", 300, 1)
    assert server.load("greeter", context_length=None)["context_length"] == 8192


def test_only_other_options_replace_the_worker(server):
    first = server.load("llama.gguf")["worker_pid"]
    assert server.load("llama.gguf")["worker_pid"] == first
    assert server.load("llama.gguf", threads=1)["worker_pid"] != first
    assert not is_running(first)


def test_a_switch_that_fails_in_the_worker_brings_the_old_model_back(start_server):
    server = start_server("--limit=loaded_models=1")
    weights = copy_model(server.models / "holed") / "model.safetensors"
    save_file({k: v for k, v in load_file(weights).items() if k != "model.norm.weight"}, weights, {"format": "pt"})
    pid = server.load("greeter")["worker_pid"]
    assert "lack model.norm.weight" in error_of(server.try_load("holed", loader="auto"))
    assert server.info()["worker_pid"] == pid
    message = error_of(server.try_load("holed", loader="fp32"))
    assert "lack model.norm.weight" in message
    assert "greeter is loaded again" in message
    assert say(server) == GREETING


def test_a_switch_on_demand_lets_a_reply_finish(start_server):
    server = start_server("--limit=loaded_models=1")
    stream = pieces(chat(server, model="endless", stream=True, max_tokens=200))
    first = next(stream)
    with ThreadPoolExecutor() as pool:
        other = pool.submit(say, server, model="greeter")
        assert first + "".join(stream) == " tick tock" * 100
        assert other.result() == GREETING


def test_clients_that_want_different_models_each_get_their_own(server):
    wanted = {"greeter": "Good morning", "endless": " tick tock"}
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda name: say(server, model=name, max_tokens=2), [*wanted] * 3))
    assert replies == [*wanted.values()] * 3


def without_tokenizer(folder):
    for path in copy_model(folder).glob("*token*"):
        path.unlink()


def test_a_folder_with_no_tokenizer_can_borrow_one(server):
    without_tokenizer(server.models / "mute")
    assert "--tokenizer" in error_of(server.try_load("mute"))
    server.load("mute", tokenizer="llama-fp16")
    assert_matches(server, expected("llama-fp16"), 0.015)


def test_the_tokenizer_flag_takes_any_folder_and_is_remembered(start_server, tmp_path):
    without_tokenizer(tmp_path / "models" / "mute")
    server = start_server("--model=mute", f"--tokenizer={TINY_LLAMA}")
    assert_matches(server, expected("llama-fp16"), 0.015)
    server.stop()
    assert_matches(start_server(), expected("llama-fp16"), 0.015)


OWN_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM
pathlib.Path({mark!r}).touch()
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_with_the_flag(start_server, tmp_path):
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    folder = copy_model(tmp_path / "models" / "own", model_type="own", auto_map=classes)
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(tmp_path / "ran")))
    wary = start_server()
    assert "--trust-remote-code" in error_of(wary.try_load("own"))
    assert not (tmp_path / "ran").exists()
    wary.stop()
    trusting = start_server("--trust-remote-code", environment={"HF_MODULES_CACHE": str(tmp_path / "code")})
    assert_matches(trusting, expected("llama-fp16"), 0.01, model="own")
    assert (tmp_path / "ran").exists()
