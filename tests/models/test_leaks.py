"""Memory and processes coming back."""

import sys
import time

import psutil
import pytest

from loadstone.models.loaders.registry import LOADERS
from loadstone.units import MIB
from scripts.harness import Server, role_of
from tests.support.client import chat, complete, is_running, pieces, wait_until
from tests.support.warm_start import WarmServer

MODELS = {"gptq": "llama-gptq-4bit-g32", "awq": "llama-awq-gemm", "rwkv": "rwkv/v4.pth", "remote": "remote/greeter"}
# The server does the same for these as for `fp32` or `auto`, but for the plan, so they repeat less often.
LIKE_ANOTHER = {"llama.cpp", "fp16", "bf16", "8bit", "4bit", "gptq", "awq"}
GROWTH_A_LOAD = 8 * MIB / 9

pytestmark = pytest.mark.cold_start


@pytest.fixture(scope="module")
def server(tmp_path_factory, zoo):
    with (
        WarmServer(tmp_path_factory.mktemp("other"), f"--model-dir={zoo}", "--no-ui", "--no-spare-worker") as other,
        Server(tmp_path_factory.mktemp("server"), f"--model-dir={zoo}", f"--remote={other.url}") as running,
    ):
        yield running


@pytest.mark.parametrize("loader", [loader.name for loader in LOADERS])
def test_loads_and_unloads_leave_nothing_behind(server, loader):
    process, repeats = psutil.Process(server.process.pid), 2 if loader in LIKE_ANOTHER else 9

    def cycle():
        server.load(MODELS.get(loader, "llama-fp16"), loader=loader)
        assert complete(server, "Hi", max_tokens=1).usage.completion_tokens == 1
        server.unload()
        return {child.pid for child in process.children(recursive=True)}

    children = cycle()
    memory, files, threads = process.memory_info().rss, process.num_fds(), process.num_threads()
    assert [cycle() for _ in range(repeats)] == [children] * repeats
    assert not any(role_of(psutil.Process(pid)) == "model" for pid in children)
    assert process.memory_info().rss - memory < repeats * GROWTH_A_LOAD
    wait_until(lambda: process.num_fds() <= files and process.num_threads() <= threads + 1)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the processes' memory maps")
def test_only_a_torch_worker_imports_torch(server):
    def has_torch(pid):
        return any("libtorch" in region.path for region in psutil.Process(pid).memory_maps())

    assert has_torch(server.load("greeter", loader="fp32")["worker_pid"])
    assert not has_torch(server.load("greeter", loader="auto")["worker_pid"])
    assert not has_torch(server.process.pid)


def test_an_idle_server_seldom_wakes(server):
    process, started = psutil.Process(server.process.pid), time.monotonic()
    before = process.num_ctx_switches().voluntary
    time.sleep(1)
    assert (process.num_ctx_switches().voluntary - before) / (time.monotonic() - started) < 150


def test_workers_die_with_a_killed_server(start_server):
    server = start_server()
    next(pieces(chat(server, model="endless", stream=True)))
    children = [child.pid for child in psutil.Process(server.process.pid).children(recursive=True)]
    assert server.info()["worker_pid"] in children
    server.kill()
    wait_until(lambda: not any(map(is_running, children)), 5)
