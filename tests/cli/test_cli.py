"""The command line."""

import json
import re
import socket

import pytest

import loadstone
from tests.support.client import chat, say
from tests.support.data import TINY_LLAMA
from tests.support.models import GREETING
from tests.support.warm_start import run_command as run


def test_the_public_python_api(capsys):
    assert loadstone.__all__ == [
        "Evaluation",
        "LoadstoneError",
        "Model",
        "Studio",
        "TrainedRun",
        "__version__",
        "load",
        "main",
    ]
    with pytest.raises(SystemExit):
        loadstone.main(["--version"])
    assert capsys.readouterr().out == f"Loadstone {loadstone.__version__}\n"


def test_bench_measures_a_model_and_remembers_nothing(tmp_path, zoo):
    flags = ["bench", f"--model-dir={zoo}", "--model=llama.gguf", "--context-length=512", "--rounds=2"]
    results = json.loads(run(tmp_path, *flags, "--json").stdout)
    assert (results["model"], results["prompt_tokens"], len(results["rounds"])) == ("llama.gguf", 256, 2)
    assert all(value > 0 for one in results["rounds"] for value in one.values())
    assert re.search(r"8 replies at once, summed +[\d.]+ tokens/s +\([\d.]+ to", run(tmp_path, *flags).stdout)
    assert "holds 512. Lower --prompt-tokens" in run(tmp_path, *flags, "--prompt-tokens=600").stderr
    assert "Name one with --model" in run(tmp_path, "bench").stderr
    (tmp_path / "other.json").write_text('{"remotes": 1}')
    assert "The remotes in other.json" in run(tmp_path, "bench", f"--settings={tmp_path / 'other.json'}").stderr


def test_flags_choose_the_model_and_old_ones_get_a_notice(start_server):
    server = start_server(
        "--model=greeter",
        "--loader=llama.cpp",
        "--context-length=256",
        "--threads=0",
        "--chat",
        "--auto-devices",
        "--gpu-memory",
        "10",
        "3500MiB",
        "--cpu-memory=4",
        "--pre_layer=1",
        "--cpu",
    )
    assert say(server) == GREETING
    assert (server.info()["loader"], server.info()["context_length"]) == ("llama.cpp", 256)
    server.stop()
    assert server.process.returncode == 0
    assert "--chat is not needed" in server.log.read_text()
    assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--model=nothing"], "no model named 'nothing'"),
        (["--loader=fp8"], "Choose from auto"),
        (["--loader=fp16", "--compress-weight"], "no option compress_weight"),
        (["--deepspeed", "--load-in-8bit"], "cannot be combined"),
        (["--limit=speed=3"], "request_bytes=64MiB"),
        (["--idle-timeout=soon"], "like 90s, 10m or 2h"),
        (["--api-key="], "not empty"),
    ],
)
def test_a_bad_flag_is_explained(tmp_path, flags, words):
    done = run(tmp_path, "--no-install", "--no-starter", "--listen-port=0", *flags)
    assert done.returncode != 0
    assert words in done.stderr
    assert "Traceback" not in done.stderr


def test_a_port_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run(tmp_path, "--no-install", "--no-starter", f"--listen-port={taken.getsockname()[1]}")
    assert "is in use" in done.stderr


def test_the_download_command(tmp_path, hub):
    hub.publish("org/tiny", TINY_LLAMA)
    assert "--model org/tiny" in run(tmp_path, "download", "org/tiny").stdout
    assert (tmp_path / "models/org/tiny/model.safetensors").is_file()
    assert run(tmp_path, "download", "org/other").returncode == 1


@pytest.mark.no_torch
def test_the_flag_for_a_chat_template_takes_any_path(start_server, tmp_path):
    (template := tmp_path / "short.jinja").write_text("{{ messages[0].content }}")
    server = start_server("--model=llama.gguf", f"--chat-template={template}")
    read = chat(server, [{"role": "user", "content": "a"}], "llama.gguf", max_tokens=0).usage.prompt_tokens
    assert read == 1
