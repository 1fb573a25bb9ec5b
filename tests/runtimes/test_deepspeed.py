"""ZeRO-3 on real ranks: Loadstone's own, and a launcher's."""

import ctypes
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import openai
import psutil
import pytest
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM

from scripts.harness import Server, command, command_environment, free_port, role_of
from tests.support.adapters import IDS, hooked, with_prefix
from tests.support.client import (
    assert_matches,
    complete,
    error_of,
    is_idle,
    is_running,
    pieces,
    prompt_logprobs,
    wait_until,
)
from tests.support.data import DATA, DEVICES, TINY_LLAMA, copy_model, expected, mean_difference, read_json
from tests.support.soft_prompts import write_control_vector
from tests.support.tools import assert_keeps_to_a_schema

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed runs on Linux")

PLAIN, SOFTENED = expected("llama-fp16"), read_json(DATA / "softprompts" / "expected.json")
ENDLESS = {"max_tokens": 2000, "logit_bias": {0: -100, 2: -100}, "stream": True}


def assert_computes_rightly(server):
    assert_matches(server, PLAIN, 0.01)
    assert_matches(server, SOFTENED, 0.01, soft_prompt="peft")


def ranks_under(pid):
    found = {}
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error, IndexError):  # it has just ended
            if (role := role_of(child)).startswith(("model", "rank")):
                found[role] = child
    return found


@pytest.mark.parametrize("device", DEVICES)
def test_one_rank_in_ram_and_on_nvme(start_server, tmp_path, device):
    # DeepSpeed swaps no tensor under 1 MiB. More feed-forward units, all zero, leave the model's results as they are.
    file = copy_model(tmp_path / "models" / "wide", intermediate_size=8192) / "model.safetensors"
    weights = load_file(file)
    for name in (name for name in weights if ".mlp." in name):
        (rows, columns), shape = weights[name].shape, (128, 8192) if "down" in name else (8192, 128)
        weights[name] = np.pad(weights[name], ((0, shape[0] - rows), (0, shape[1] - columns)))
    save_file(weights, file)
    server = start_server(
        "--model=wide", "--deepspeed", f"--device={device}", f"--nvme-offload-dir={tmp_path / 'nvme'}"
    )
    assert_computes_rightly(server)
    assert server.info()["route"].endswith("1 rank, offloaded to NVMe")
    assert sum(path.stat().st_size for path in (tmp_path / "nvme").rglob("*.swp")) == 6 * 8192 * 128 * 2
    server.load("llama-fp16", loader="deepspeed", device=device, offload="cpu")
    assert_computes_rightly(server)
    server.unload()
    assert not [*(tmp_path / "nvme").iterdir()]


def test_without_libaio_the_current_model_stays(start_server):
    server = start_server("--model=llama.gguf", environment={"CFLAGS": "-nostdinc"})
    pid = server.info()["worker_pid"]
    assert "needs libaio" in error_of(server.try_load("llama-fp16", loader="deepspeed", offload="nvme"))
    assert server.info()["worker_pid"] == pid


@pytest.mark.cold_start
def test_two_ranks_stream_stop_and_survive_a_death(start_server):
    server = start_server()
    server.load("llama-fp16", loader="deepspeed", ranks=2, device="cpu")
    assert_computes_rightly(server)
    direction = np.linspace(-2, 2, 128)
    write_control_vector(server.home / "softprompts" / "up.gguf", {"direction.1": direction})
    with hooked(AutoModelForCausalLM.from_pretrained(TINY_LLAMA, dtype="float32"), {1: direction}) as model:
        wanted = with_prefix(model, server.home / "softprompts" / "deep")
    assert mean_difference(prompt_logprobs(server, IDS, soft_prompt=["deep", "up"]), wanted) < 0.015
    assert_keeps_to_a_schema(server)
    ranks = ranks_under(server.process.pid)
    assert ranks.keys() == {"model", "rank 1"}
    next(pieces(stream := complete(server, "Hi", **ENDLESS)))
    stream.close()
    wait_until(lambda: all(is_idle(rank.pid) for rank in ranks.values()), 5)

    next(stream := pieces(complete(server, "Hi", **ENDLESS)))
    ranks["rank 1"].kill()
    with pytest.raises(openai.APIError, match="rank 1 process was killed"):
        list(stream)
    wait_until(lambda: not is_running(ranks["model"].pid), 5)
    assert_matches(server, PLAIN, 0.01)
    server.load("llama.gguf")
    assert ranks_under(server.process.pid).keys() == {"model"}


@contextmanager
def launched(home, zoo, launcher, *flags, port):
    """The launcher's process, with all that it starts."""
    shutil.copytree(DATA / "softprompts", home / "softprompts")
    own = command(
        home, "--no-install", "--cpu", "--no-ui", "--deepspeed", f"--model-dir={zoo}", f"--listen-port={port}", *flags
    )
    with (home / "log").open("w") as log:
        process = subprocess.Popen([*launcher, *own[2:]], env=command_environment(), stdout=log, stderr=log)
    try:
        yield process
    finally:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
        process.kill()
        process.wait()
        print((home / "log").read_text())


def answers(server):
    with suppress(Exception):
        return server.http.get("/health").is_success


def test_under_the_deepspeed_launcher(tmp_path, zoo):
    server, tool = Server(tmp_path / "client"), Path(sys.executable).with_name("deepspeed")
    launcher = [tool, "--num_accelerators=2", f"--master_port={free_port()}", "--module"]
    with launched(tmp_path / "a", zoo, launcher, "--model=llama-fp16", port=server.port) as process:
        wait_until(lambda: answers(server), 120)
        assert_computes_rightly(server)
        assert "2 ranks" in server.info()["route"]
        server.load("llama.gguf", loader="auto")
        assert ranks_under(process.pid).keys() == {"model"}
        psutil.Process(server.info()["worker_pid"]).parent().terminate()  # rank 0 alone
        assert process.wait(30) == 0


@pytest.fixture
def two_hosts():
    """Two network namespaces on one wire. The test itself runs in the first."""
    names, libc = [f"loadstone-{os.getpid()}-{side}" for side in "ab"], ctypes.CDLL(None, use_errno=True)

    def ip(*words):
        subprocess.run(["ip", *words], check=True, capture_output=True)

    with ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            ip("link", "add", "wire", "netns", names[0], "type", "veth", "peer", "name", "wire", "netns", names[1])
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2, and the right to make network namespaces")
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"192.0.2.{number}/24", "dev", "wire")
            for interface in ("lo", "wire"):
                ip("-n", name, "link", "set", interface, "up")
        stack.callback(libc.setns, stack.enter_context(open("/proc/thread-self/ns/net")).fileno(), 0)
        assert libc.setns(stack.enter_context(open(f"/run/netns/{names[0]}")).fileno(), 0) == 0
        yield names


def test_under_torchrun_on_two_hosts(tmp_path, zoo, two_hosts):
    server = Server(tmp_path / "client")
    with ExitStack() as stack:
        nodes = []
        for rank, name in enumerate(two_hosts):
            launcher = ["ip", "netns", "exec", name, sys.executable, "-m", "torch.distributed.run", "--nnodes=2",
                        f"--node-rank={rank}", "--master-addr=192.0.2.1", "-m"]  # fmt: skip
            flags = "--no-starter", "--limit=rank_seconds=8"
            nodes.append(stack.enter_context(launched(tmp_path / name, zoo, launcher, *flags, port=server.port)))
        wait_until(lambda: answers(server), 120)
        assert "2 ranks" in (info := server.load("llama-fp16"))["route"]
        assert [ranks_under(node.pid).keys() for node in nodes] == [{"model"}, {"rank 1"}]
        assert_computes_rightly(server)

        shutil.copytree(zoo / "llama-fp16", tmp_path / two_hosts[0] / "models" / "only-here")
        assert "Rank 1 cannot load it: There is no model" in error_of(server.try_load("only-here"))
        assert server.info()["worker_pid"] == info["worker_pid"]

        next(stream := pieces(complete(server, "Hi", **ENDLESS)))
        subprocess.run(["ip", "-n", two_hosts[1], "link", "set", "wire", "down"], check=True)
        with pytest.raises(openai.APIError, match="Rank 1 has stopped, or cannot be reached"):
            list(stream)
        wait_until(lambda: not any(node.poll() is None and ranks_under(node.pid) for node in nodes), 20)
