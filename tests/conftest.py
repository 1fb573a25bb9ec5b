import os
import shutil
from collections import Counter
from contextlib import ExitStack, closing

import pytest
import torch
from hypothesis import HealthCheck, settings

import loadstone.runtimes.llama_cpp  # noqa: F401 (so that `import llama_cpp` finds prebuilt libraries too)
from loadstone.hardware import detect_gpus
from loadstone.settings import Settings
from loadstone.shared import SharedState
from scripts.harness import Server, link_starter
from tests.support import models
from tests.support.data import CHECKPOINTS, DATA, copy_model
from tests.support.families import Families
from tests.support.hub import running_hub
from tests.support.recurrent import write_rwkv
from tests.support.warm_start import WarmServer, borrowing_warm_worker, forking_children

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support.client", "tests.support.page")

# Every server and every `shared` depends on the zoo.
SLOW_FIXTURES = {"zoo", "families", "starter_dir", "hub", "browser"}
LONG_FILES = {"test_leaks.py", "test_deepspeed.py", "test_install.py"}  # few tests, each as long as many others


def pytest_configure():
    # A core for each of xdist's processes, with all that it starts. Runtimes that share cores spin against each other.
    if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        count = min(int(os.environ["PYTEST_XDIST_WORKER_COUNT"]), len(cores))
        os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) % count :: count])
        torch.set_num_threads(len(os.sched_getaffinity(0)))  # it counted the cores when it was imported


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    for item in items:
        if not SLOW_FIXTURES.isdisjoint(item.fixturenames):
            item.add_marker(pytest.mark.slow)
    slow_tests = Counter(item.path for item in items if item.get_closest_marker("slow"))

    def place(item):
        """Long files go first, so that short ones even out the end. The browser's stay together, to start it once."""
        is_long = item.path.name in LONG_FILES
        return not is_long, item.path.parent.name != "browser", -slow_tests[item.path], item.path

    items.sort(key=place)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not detect_gpus():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """A model folder that many tests read, and none changes."""
    folder = tmp_path_factory.mktemp("zoo")
    for checkpoint in CHECKPOINTS.iterdir():
        copy_model(folder / checkpoint.name, checkpoint)
    models.write_gguf(folder / "llama.gguf")
    write_rwkv(folder / "rwkv" / "v4.pth", 4)
    models.scripted(folder / "greeter", ["Good", " morning", " to", " you", "!!"])
    models.scripted(folder / "endless", [" tick", " tock"], endless=True, slow=True)
    return folder


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    return Families(tmp_path_factory.mktemp("families"))


@pytest.fixture(scope="session")
def starter_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("starter")
    link_starter(folder)
    return folder


def _server(request, home, zoo, *flags, **options):
    marked = request.node.get_closest_marker
    defaults = [f"--model-dir={zoo}"] if zoo else []
    if marked("no_torch"):
        defaults.append("--no-spare-worker")
    if not (marked("browser") or marked("ui")):
        defaults.append("--no-ui")
    # A fork's libraries have read their variables already, so a server with an `environment` is a new interpreter.
    kind = Server if options or marked("cold_start") else WarmServer
    shutil.copytree(DATA / "softprompts", home / "softprompts", dirs_exist_ok=True)
    return kind(home, *defaults, *flags, **options)


@pytest.fixture(scope="module")
def server(tmp_path_factory, zoo, request):
    """One server for a file's tests. They add models of their own to `server.models`."""
    with _server(request, tmp_path_factory.mktemp("server"), zoo) as running:
        yield running


@pytest.fixture
def start_server(tmp_path, zoo, request):
    def start(*flags, zoo=zoo, **options):
        return stack.enter_context(_server(request, tmp_path, zoo, *flags, **options))

    with ExitStack() as stack:
        yield start


@pytest.fixture
def app_settings(tmp_path, zoo):
    shutil.copytree(DATA / "softprompts", tmp_path / "softprompts", dirs_exist_ok=True)
    (tmp_path / "models").mkdir(exist_ok=True)
    return Settings(
        (tmp_path / "models", zoo), *(tmp_path / name for name in ("softprompts", "extensions", "data", "loras"))
    )


@pytest.fixture(scope="session", autouse=True)
def _one_warm_worker():
    """For the models that the test process loads itself."""
    with borrowing_warm_worker():
        yield


@pytest.fixture
def shared(app_settings):
    with forking_children(), closing(SharedState(app_settings)) as state:
        yield state


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Every process that the test starts takes it for Hugging Face."""
    with running_hub(tmp_path / "hf-home") as running:
        for variable in running.environment.items():
            monkeypatch.setenv(*variable)
        yield running
