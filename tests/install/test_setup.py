"""The settings file, the classic flags, `doctor`, and an installed wheel."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv

import pytest

from loadstone.cli import read_flags
from loadstone.cli.classic import review_classic_flags
from loadstone.cli.run_flags import run_settings
from loadstone.errors import BadFileError
from scripts.harness import ROOT, Server, run_command
from tests.support.client import say
from tests.support.models import GREETING


def flags_with(tmp_path, stored, *words):
    (tmp_path / "settings.json").write_bytes(json.dumps(stored, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    return read_flags([*words, f"--data-dir={tmp_path}"])


def test_the_file_says_what_flags_would_and_the_command_line_outranks_it(tmp_path, caplog):
    stored = {
        "Listen-Port": "7000", "listen": True, "cpu": "no", "model_dir": ["a", "~/b"], "api_key": "secret",
        "model": "x",
        "limit": {"json_depth": 9.0, "loaded_models": 1}, "gpu_memory": [10, "3500MiB"], "auto_devices": True,
        "idle_timeout": "2m", "allow_host": "a.test", "context_length": 512.0, "threads": None,
    }  # fmt: skip
    words = [
        "--listen-port=7000", "--listen", "--model-dir", str(tmp_path / "a"), "~/b", "--api-key=secret", "--model=x",
        "--limit=json_depth=9", "--limit=loaded_models=1", "--gpu-memory", "10", "3500MiB", "--auto-devices",
        "--idle-timeout=2m", "--allow-host=a.test", "--context-length=512",
    ]  # fmt: skip
    from_file, from_words = vars(flags_with(tmp_path, stored)), vars(flags_with(tmp_path, {}, *words))
    assert (from_file.pop("origins")["listen"], from_words.pop("origins")["listen"]) == ("settings.json", "--listen")
    assert from_file | {"mirrored": []} == from_words
    flags = flags_with(tmp_path, stored, "--listen-port=7860", "--model-dir=/c", "--limit=json_depth=5")
    settings, _ = run_settings(flags)
    assert (flags.listen_port, [*map(str, settings.model_dirs)]) == (7860, ["/c"])
    assert (settings.limits.json_depth, settings.limits.loaded_models, "secret" in str(settings.stored)) == (
        5,
        1,
        False,
    )
    assert not run_settings(flags_with(tmp_path, {"trust_remote_code": True}))[0].trust_remote_code
    other = flags_with(tmp_path, stored, "softprompt", "inspect", "a")
    assert (other.model_dir[0], other.model) == (tmp_path / "a", None)


@pytest.mark.parametrize(
    ("stored", "words"),
    [({"listen": "maybe"}, "true or false"), ({"listen_port": "x"}, "invalid int"),
     ({"device": "tpu"}, "invalid choice"),
     ({"model": ["a", "b"]}, "one value"), ({"limit": {"speed": 1}}, "request_bytes=64MiB")],
)  # fmt: skip
def test_a_bad_setting_is_named(tmp_path, stored, words):
    with pytest.raises(BadFileError, match=f"settings.json, {next(iter(stored))} is wrong.*{words}"):
        flags_with(tmp_path, stored)


@pytest.mark.parametrize(
    ("line", "loader", "options"),
    [
        ("--model m --cai-chat --no-stream --auto-devices --gpu-memory 10 3500MiB --cpu-memory 16 --disk "
         "--disk-cache-dir cache --load-in-8bit --lora l --lora-dir loras/ --model-dir models/ --extensions example "
         "--verbose --listen --listen-port 7000 --share --auto-launch --gradio-auth-path users",
         "8bit", {"auto_devices": "on", "gpu_memory": "10 3500MiB", "cpu_memory": "16", "disk": "on", "lora": "l"}),
        ("--model m --chat --wbits 4 --groupsize 128 --model_type LLaMA --pre_layer 20 --no-cache --threads 0 --cpu",
         None, {"wbits": 4, "groupsize": 128}),
        ("--model m --gptq-bits 3 --gptq-model-type opt --gptq-pre-layer 0 --notebook", None, {"wbits": 3}),
        ("--model m --flexgen --percent 0 100 100 0 100 0 --compress-weight --pin-weight F",
         "flexgen", {"percent": "0 100 100 0 100 0", "compress_weight": "on", "pin_weight": "off"}),
        ("--model m --deepspeed --bf16 --nvme-offload-dir nvme --local_rank 0", "deepspeed", {"dtype": "bf16"}),
        ("--model m --rwkv-strategy cpu_fp32 --rwkv-cuda-on", None, {"rwkv_strategy": "cpu_fp32"}),
    ],
)  # fmt: skip
def test_the_classic_flags_keep_their_meaning(tmp_path, line, loader, options):
    review_classic_flags(flags := flags_with(tmp_path, {}, *line.split()))
    assert (run_settings(flags)[1], flags.loader) == (options, loader)


@pytest.mark.slow
def test_doctor_names_a_library_that_is_broken(tmp_path, monkeypatch):
    for name in ("torch", "bitsandbytes", "gptqmodel", "deepspeed", "rwkv"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('libmissing.so')")
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "a.gguf").write_bytes(b"GGUF")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    done = run_command(tmp_path, "doctor")
    rows = dict(line.split(None, 1) for line in done.stdout.partition("Loaders\n")[2].splitlines())
    assert (done.returncode, rows["llama.cpp"][:5], "0 of 1 model can be loaded" in done.stdout) == (0, "works", True)
    assert rows["fp16"].startswith("does not work")
    assert "libmissing.so" in rows["fp16"]


def test_a_wheel_serves_a_chat_with_its_page_and_extensions(tmp_path, zoo, monkeypatch):
    """In an environment of its own, which borrows the libraries from this one."""
    (source := tmp_path / "source").mkdir()
    for name in ("modules", "extensions"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source], check=True)
    venv.create(environment := tmp_path / "environment")
    python = environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    subprocess.run([*pip, "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl")], check=True)
    (next(environment.rglob("site-packages")) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    shutil.rmtree(source)
    monkeypatch.chdir(tmp_path)
    flags = f"--model-dir={zoo}", "--no-spare-worker", "--extensions=example"
    with Server(tmp_path, *flags, environment={"PYTHONPATH": ""}, program=[python.with_name("loadstone")]) as server:
        assert say(server, model="greeter") == GREETING
        assert all(part in server.http.get("/").text for part in ("Loadstone._start", "#lab-layout"))
        listed = server.http.get("/ui/status?tab=extensions").json()["html"]["extension-list"]
        assert all(name in listed for name in ("example", "documents", "voice_input", "spoken_replies"))
        assert server.http.get("/ui/example").is_success
        assert "Traceback" not in server.log.read_text()
