"""Several models at once, idle ones, and the spare worker."""

import sys
from dataclasses import replace

import openai
import psutil
import pytest

from loadstone.hardware import Gpu, Hardware
from loadstone.models.memory.eviction import Tenant, who_stays
from loadstone.process.warm_worker import WarmWorker
from loadstone.runtimes.placement import MemoryPlan, Share
from loadstone.shared import SharedState
from loadstone.units import GIB
from scripts.harness import role_of
from tests.support import models
from tests.support.client import chat, error_of, is_running, pieces, say, wait_until
from tests.support.data import DEVICES
from tests.support.models import GREETING

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")

pytestmark = pytest.mark.cold_start


@pytest.fixture
def empty(server):
    server.http.post("/v1/internal/model/unload", json={"all": True}).raise_for_status()
    assert loaded(server) == set()
    return server


def loaded(server):
    return {model["id"] for model in server.http.get("/v1/models").json()["data"] if model["loaded"]}


def spares(server):
    return [child for child in psutil.Process(server.process.pid).children() if role_of(child) == "spare"]


def test_the_least_recently_used_model_goes_first(empty):
    pids = {name: empty.load(name, loader="auto")["worker_pid"] for name in ("greeter", "llama.gguf", "gpt2-fp16")}
    assert say(empty, model="greeter") == GREETING
    assert (empty.info()["model_name"], empty.info()["worker_pid"]) == ("greeter", pids["greeter"])
    empty.load("llama-fp16")
    assert loaded(empty) == {"greeter", "gpt2-fp16", "llama-fp16"}
    assert [is_running(pid) for pid in pids.values()] == [True, False, True]
    assert empty.load("gpt2-fp16")["worker_pid"] == pids["gpt2-fp16"]


def test_an_unload_frees_that_model_alone(empty):
    pids = [empty.load(name, loader="auto")["worker_pid"] for name in ("greeter", "llama.gguf", "gpt2-fp16")]
    empty.http.post("/v1/internal/model/unload", json={"model_name": "greeter"}).raise_for_status()
    assert ([*map(is_running, pids)], empty.info()["model_name"]) == ([False, True, True], "gpt2-fp16")
    empty.unload()
    assert ([*map(is_running, pids)], empty.info()["model_name"]) == ([False, True, False], None)
    assert "model is llama.gguf" in error_of(empty.http.get("/v1/internal/model/info?model_name=greeter"), 404)


def test_a_reply_goes_on_through_a_switch_and_a_failed_one(empty):
    stream = pieces(chat(empty, model="endless", stream=True, max_tokens=600))
    first = next(stream)
    empty.load("greeter")
    assert empty.try_load("llama-fp16", loader="auto", draft_model="rwkv/v4.pth").is_error
    assert say(empty) == GREETING
    assert first + "".join(stream) == " tick tock" * 300


@pytest.mark.parametrize("on_demand", [False, True])
def test_a_resident_model_whose_files_have_changed_is_read_again(empty, on_demand):
    name = f"changing-{on_demand}"
    models.scripted(empty.models / name, ["Old"])
    assert say(empty, model=name) == "Old"
    empty.load("greeter")
    (empty.models / name).rename(empty.home / name)
    models.scripted(empty.models / name, ["New"])
    if not on_demand:
        empty.load(name)
    assert say(empty, model=name if on_demand else "") == "New"


def test_an_idle_model_gives_its_memory_back_and_returns_when_asked(start_server):
    server = start_server("--idle-timeout=1.5s")
    pids = [server.load(name)["worker_pid"] for name in ("greeter", "endless")]
    stream = chat(server, stream=True, extra_body={"speculation": False})
    wait_until(lambda: not is_running(pids[0]))
    assert loaded(server) == {"endless"}
    stream.close()
    wait_until(lambda: not is_running(pids[1]))
    assert (loaded(server), server.info()["model_name"], server.info()["worker_pid"]) == (set(), "endless", None)
    assert say(server, max_tokens=2) == " tick tock"


def test_unused_models_go_when_memory_runs_short(shared):
    first, second = (shared.models.load(name) for name in ("greeter", "llama.gguf"))
    shared.models._housekeeper.tidy(free_memory=100 * GIB)
    assert shared.models.residents == [second, first]
    for _ in range(2):
        shared.models._housekeeper.tidy(free_memory=0)
    assert (shared.models.residents, is_running(first.pid), is_running(second.pid)) == ([second], False, True)


def tenant(name, rooms, **sizes):
    shares = [
        Share(0 if place == "gpu" else place, place, rooms[place] * GIB, size * GIB) for place, size in sizes.items()
    ]
    return Tenant(name, MemoryPlan(tuple(shares)))


@pytest.mark.parametrize(
    ("kind", "new", "residents", "staying"),
    [
        ("cuda", {"cpu": 10}, [{"cpu": 10}, {"cpu": 10}], "a"),  # 30 GiB are free, and 6.4 are left to other programs
        ("cuda", {"cpu": 10}, [{"cpu": 14}, {"cpu": 3}], "b"),
        ("cuda", {"cpu": 1}, [{"cpu": 1}, {"cpu": 1}, {"cpu": 1}], "ab"),
        ("cuda", {"gpu": 12, "cpu": 1}, [{"gpu": 9, "cpu": 1}, {"gpu": 7, "cpu": 1}], "b"),
        ("cuda", {"cpu": 20}, [{"gpu": 19, "cpu": 1}], "a"),
        ("metal", {"cpu": 20}, [{"gpu": 19, "cpu": 1}], ""),
        ("cuda", {"cpu": 1, "disk": 5}, [{"cpu": 1}], ""),
        ("cuda", {"cpu": 1}, [{"cpu": 1, "disk": 5}], ""),
    ],
)
def test_who_stays(kind, new, residents, staying):
    hardware, rooms = Hardware(8, 32 * GIB, 30 * GIB, (Gpu(kind, "Card", 24 * GIB, 21 * GIB),)), {"gpu": 20, "cpu": 29}
    rooms["disk"] = 99
    others = [tenant(name, rooms, **sizes) for name, sizes in zip("abc", residents, strict=False)]
    assert who_stays(tenant("new", rooms, **new), others, hardware, 3) == [*staying]


@on_linux
@pytest.mark.parametrize("device", DEVICES)
def test_torch_workers_come_from_the_spare_and_outlive_it(empty, device):
    worker = psutil.Process(empty.load("endless", loader="fp32", device=device)["worker_pid"])
    (spare,) = spares(empty)
    assert (worker.parent(), role_of(worker), spare.num_threads()) == (spare, "model", 1)
    spare.kill()
    assert say(empty, max_tokens=2) == " tick tock"
    stream = pieces(chat(empty, stream=True))
    next(stream)
    worker.kill()
    with pytest.raises(openai.APIError, match="model process was killed"):
        list(stream)
    assert say(empty, max_tokens=2) == " tick tock"
    empty.load("endless", loader="auto", device=None)


@on_linux
def test_the_spare_starts_by_itself_and_goes_with_the_server(start_server):
    server = start_server()
    (spare,) = wait_until(lambda: spares(server), 40)
    worker = psutil.Process(server.load("greeter", loader="fp32")["worker_pid"])
    assert worker.parent() == spare
    server.kill()
    wait_until(lambda: not (is_running(spare.pid) or is_running(worker.pid)), 5)


def test_where_nothing_forks_the_spare_becomes_the_worker(app_settings, monkeypatch):
    monkeypatch.setattr("loadstone.models.manager.WarmWorker", lambda enabled: WarmWorker(enabled=enabled, forks=False))
    shared, own = SharedState(app_settings), psutil.Process()
    try:
        before = set(own.children())
        shared.models.warm_worker.warm()
        (spare,) = set(own.children()) - before
        assert shared.models.load("greeter", "fp32").pid == spare.pid
        shared.models.unload()
        assert not is_running(spare.pid)
    finally:
        shared.close()


def test_the_spare_can_be_switched_off(app_settings):
    shared, before = SharedState(replace(app_settings, spare_worker=False)), psutil.Process().children()
    shared.models.warm_worker.warm()
    assert psutil.Process().children() == before
    shared.close()
