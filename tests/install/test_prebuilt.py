"""Fetching llama.cpp from a mirror on loopback. The archives hold the real libraries of this environment."""

import errno
import hashlib
import io
import os
import random
import shutil
import sys
import tarfile
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import httpx2
import llama_cpp
import pytest

from loadstone.errors import LoadstoneError
from loadstone.hardware import detect_gpus
from loadstone.install import index, llama_source, prebuilt, releases, trial
from loadstone.install import installer as installer_module
from loadstone.install.archives import fetch
from loadstone.install.index import pip_settings
from loadstone.install.installer import Installer
from loadstone.install.packages import CONVERTER, LLAMA_CPP, TORCH, PackageStatus
from loadstone.install.pip_packages import PipPackages
from loadstone.install.releases import Archive, Machine
from loadstone.installed import MIRROR, OWN_LIBRARIES, Device, Libraries, read_libraries, source_dir
from loadstone.tasks import Task
from scripts.harness import free_port
from tests.install.test_choice import linux, nvidia

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="its archives are laid out as for Linux")
LIBRARIES = Path(llama_cpp.llama_cpp._base_path)
CPU, VULKAN = (f"llama-b12651-bin-ubuntu-{name}.tar.gz" for name in ("x64", "vulkan-x64"))
NO_GPU = Machine("linux", "x64")


def tar_of(files):
    """A value that is text is a link's target."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz", compresslevel=0) as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(data, str):
                member.type, member.linkname, data = tarfile.SYMTYPE, data, b""
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return packed.getvalue()


BROKEN = tar_of({"llama-b12651/libggml-base.so": b"no library" * 9999})


@pytest.fixture(scope="module")
def real():
    if detect_gpus():
        pytest.skip("needs libraries for the CPU alone")
    files = {"llama-b12651/llama-server": b"a program"}
    for path in LIBRARIES.glob("lib*.so*"):
        if "mtmd" not in path.name:
            short = f"{path.name.partition('.so')[0]}.so"
            files[f"llama-b12651/{path.name}"] = path.read_bytes() if path.name == short else short
    return tar_of(files)


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path[1:])
        self.server.passwords.add(self.headers["Authorization"])
        if (data := self.server.files.get(self.path[1:])) is None:
            return self.send_error(404)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(data) - start)
        self.end_headers()
        self.wfile.write(data[start : self.server.cuts.pop(0) if self.server.cuts else None])
        return None

    def log_message(self, *_):
        pass


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    (tmp_path / "loadstone").mkdir()
    source_dir().mkdir()
    for name in ("CMAKE_ARGS", "GGML_VK_VISIBLE_DEVICES", OWN_LIBRARIES):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(index, "pip_settings", dict)  # asking pip takes half a second
    monkeypatch.setattr(installer_module, "driver_gpus", tuple)
    monkeypatch.setattr(prebuilt, "this_machine", lambda: NO_GPU)
    return tmp_path / "loadstone"


@pytest.fixture
def mirror(home, monkeypatch):
    def publish(name, data):
        server.files[name] = data
        pins = 99, hashlib.sha256(data).hexdigest()
        monkeypatch.setitem(releases._ARCHIVES, name.removeprefix("llama-b12651-bin-"), pins)
        return Archive(name, *pins)

    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.files, server.asked, server.cuts, server.passwords, server.publish = {}, [], [], set(), publish
        monkeypatch.setenv(MIRROR, url := f"http://127.0.0.1:{server.server_port}")
        server.url = url
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def pip(monkeypatch):
    """The packages that pip was asked for, in an environment that starts with none."""
    done = []
    monkeypatch.setattr(PipPackages, "status", lambda _, one: PackageStatus("ready" if one in done else "missing"))
    monkeypatch.setattr(PipPackages, "is_due", lambda self, one, retry: bool(self._records) and one not in done)
    monkeypatch.setattr(PipPackages, "compiled_for", lambda _: "cpu" if LLAMA_CPP in done else None)
    monkeypatch.setattr(PipPackages, "install", lambda _, one, task, **more: done.append(one))
    return done


@pytest.fixture
def any_trial_passes(monkeypatch):
    monkeypatch.setattr(prebuilt, "try_libraries", lambda folder, task, needs_gpu: Libraries(folder))


def start(records=None, **options):
    installer = Installer(records)
    for task in installer.start(LLAMA_CPP, **options):
        task.ended.wait()
    return installer.status(LLAMA_CPP)


def folders(home):
    return sorted(path.name for path in home.iterdir() if path.is_dir() and path != source_dir())


def test_each_way_is_tried_until_one_decodes(home, mirror, real, pip, monkeypatch):
    monkeypatch.setattr(prebuilt, "this_machine", lambda: linux(nvidia(8.9, 580)))
    mirror.publish("llama-b12651-bin-ubuntu-cuda-12.8-x64.tar.gz", BROKEN)
    monkeypatch.setitem(releases._CUDA_RUNTIMES, "linux", mirror.publish("cudart.tar.gz", tar_of({})))
    mirror.publish(VULKAN, real)
    mirror.publish(CPU, real)
    status = start(home)
    assert (status.state, status.detail, pip) == ("ready", "Prebuilt for the CPU.", [])
    assert "The CUDA build: It does not load (libggml-base.so: invalid ELF header)" in status.faster
    assert "The Vulkan build: It finds no GPU" in status.faster
    assert folders(home) == [read_libraries().folder.name] == ["llama-b12651-cpu"]
    assert not (read_libraries().folder / "llama-server").exists()
    mirror.asked.clear()
    assert (start(home), mirror.asked) == (status, [])


def test_a_users_own_libraries_must_be_of_the_commit(home, pip, monkeypatch, tmp_path):
    monkeypatch.setenv(OWN_LIBRARIES, str(tmp_path))
    assert "holds no shared libraries" in start(home).detail
    monkeypatch.setenv(OWN_LIBRARIES, str(LIBRARIES))
    with monkeypatch.context() as other:
        other.setattr(trial, "COMMIT", "0123456ab")
        status = start(home)
    assert (status.state, pip) == ("failed", [])
    assert "It is llama.cpp f5e6915" in status.detail
    assert Installer(home).provide(LLAMA_CPP, Task("Loading")) is None
    assert read_libraries().folder == LIBRARIES
    monkeypatch.delenv(OWN_LIBRARIES)
    assert read_libraries() is None


@pytest.mark.parametrize(("seconds", "cpu_is_faster"), [((1.0, 2.0), True), ((2.0, 1.0), False)])
def test_integrated_graphics_are_used_if_they_are_faster(tmp_path, monkeypatch, seconds, cpu_is_faster):
    devices, sent = [Device("Vulkan", "Radeon 780M", 1, 1, integrated=True)], []
    for name in (OWN_LIBRARIES, "CUDA_VISIBLE_DEVICES"):  # the trial changes these, as it has a process to itself
        monkeypatch.setenv(name, "")
    monkeypatch.setattr("loadstone.runtimes.llama_cpp.libraries.gpu_devices", lambda: devices)
    monkeypatch.setattr("loadstone.runtimes.llama_cpp.trial.time_turns", lambda *_: seconds)
    trial._try(releases.COMMIT, LIBRARIES, tmp_path, True, SimpleNamespace(report=print, send=sent.append))
    assert sent == [Libraries(LIBRARIES, tuple(devices), cpu_is_faster)]


@pytest.mark.parametrize(
    ("fault", "words", "is_tried_again"),
    [
        ("hash", "does not have the pinned SHA-256", False),
        ("cut", "was cut off", True),
        ("absent", "answered 404", True),
        ("network", "127.0.0.1 cannot be reached", True),
        ("disk", "No space left on device. Free some space", True),
    ],
)
def test_a_failed_download_leaves_nothing_and_names_the_cure(
    home, mirror, pip, any_trial_passes, monkeypatch, fault, words, is_tried_again
):
    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    mirror.publish(CPU, BROKEN)
    with monkeypatch.context() as broken:
        if fault == "hash":
            broken.setitem(mirror.files, CPU, BROKEN[:-1] + b"!")
        elif fault == "cut":
            mirror.cuts += [100, 200, 300]
        elif fault == "absent":
            broken.delitem(mirror.files, CPU)
        elif fault == "network":
            broken.setenv(MIRROR, f"http://user:secret@127.0.0.1:{free_port()}")
        else:
            broken.setattr(shutil, "copyfileobj", no_space)
        status = start()
    assert (status.state, folders(home)) == ("failed", [])
    assert words in status.detail
    assert "--llama-cpp-mirror" in status.detail
    assert "secret" not in status.detail + "".join(path.read_text() for path in home.glob("*.json"))
    assert (start().state == "ready") == is_tried_again
    assert start(retry=True).state == "ready"


def test_a_gpu_build_that_could_not_be_fetched_is_tried_at_the_next_start(home, mirror, pip, monkeypatch):
    monkeypatch.setattr(prebuilt, "this_machine", lambda: linux(nvidia(7.5, 470)))
    monkeypatch.setattr(prebuilt, "_try", lambda way, folder, task: Libraries(folder))
    mirror.publish(CPU, BROKEN)
    mirror.publish(VULKAN, BROKEN)
    mirror.cuts += [1, 2, 3, 5000]  # the fourth is the CPU's, which resumes
    assert "Update the driver. The Vulkan build: The download" in start(home).faster
    assert folders(home) == ["llama-b12651-cpu"]
    assert start(home).detail.startswith("Prebuilt for Vulkan")
    assert (folders(home), mirror.asked.count(CPU)) == (["llama-b12651-vulkan"], 2)


@pytest.mark.parametrize(("system", "installed"), [("linux", [TORCH, LLAMA_CPP]), ("win32", [])])
def test_with_nothing_to_download_pytorch_comes_first_and_then_the_compiler(
    home, mirror, pip, monkeypatch, system, installed
):
    monkeypatch.setattr(installer_module, "sys", type("sys", (), {"platform": system}))
    assert (start(home).state, pip) == ("ready" if installed else "failed", installed)


def test_a_compiled_llama_cpp_is_replaced_only_for_a_gpu(home, mirror, pip, monkeypatch):
    monkeypatch.setattr(prebuilt, "_try", lambda way, folder, task: Libraries(folder))
    pip.append(LLAMA_CPP)
    mirror.publish(CPU, BROKEN)
    assert (start(home).state, mirror.asked) == ("ready", [])
    monkeypatch.setattr(prebuilt, "this_machine", linux)
    assert "The Vulkan build: 127.0.0.1 answered 404" in start(home).faster
    mirror.publish(VULKAN, BROKEN)
    assert start(home).detail.startswith("Prebuilt for Vulkan")
    assert mirror.asked == [VULKAN] * 2


def test_the_source_comes_from_pips_index(home, mirror, monkeypatch):
    source_dir().rmdir()
    monkeypatch.setattr(index, "pip_settings", pip_settings)
    kept = ["conversion/__init__.py", "gguf-py/gguf/lazy.py", "convert_lora_to_gguf.py", "models/templates/a.jinja"]
    files = {f"root/vendor/llama.cpp/{name}": b"" for name in (*kept, "src/llama.cpp", "ui/" + "long/" * 60 + "a")}
    archive = mirror.publish("files/source.tar.gz", tar_of(files | {"root/llama_cpp/llama.py": b""}))
    monkeypatch.setattr(llama_source, "SOURCE", replace(archive, name="source.tar.gz"))
    mirror.files["simple/llama-cpp-python/"] = f'<a href="{mirror.url}/files/source.tar.gz#sha256=0">'.encode()
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    (settings := home / "pip.conf").write_text(f"[global]\nindex-url = {mirror.url.replace('//', '//u:p@')}/simple\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(settings))
    assert Installer(None).provide(CONVERTER, Task("Loading")) is None
    found = {path.relative_to(source_dir()).as_posix() for path in source_dir().rglob("*") if path.is_file()}
    assert (found, mirror.passwords) == ({*kept, "binding/llama_cpp/llama.py"}, {"Basic dTpw"})


def test_a_download_resumes_wherever_it_is_cut(mirror, tmp_path):
    generator = random.Random(0)
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as zipped:
        zipped.writestr("llama.dll", content := generator.randbytes(100_000))
    archive = mirror.publish("a.zip", packed.getvalue())
    with httpx2.Client() as client:
        for _ in range(20):
            mirror.cuts += sorted(generator.sample(range(100_000), 2))
            fetch(client, f"{mirror.url}/a.zip", archive, tmp_path, prebuilt.needed_name, Task("Fetching"))
            assert (tmp_path / "llama.dll").read_bytes() == content


@pytest.mark.parametrize("files", [{"../outside": b""}, {"/outside": b""}, {"link": "../outside"}, {"C:outside": b""}])
def test_nothing_is_unpacked_outside_its_folder(mirror, tmp_path, files):
    archive = mirror.publish("a.tar.gz", tar_of(files))
    (folder := tmp_path / "inside").mkdir()
    with httpx2.Client() as client, pytest.raises(LoadstoneError, match=r"unsafe|leads out"):
        fetch(client, f"{mirror.url}/a.tar.gz", archive, folder, str, Task("Fetching"))


@pytest.mark.no_torch
def test_a_load_waits_for_pytorch_only_if_it_needs_it(shared, monkeypatch):
    pip_may_end, status = threading.Event(), PipPackages.status

    def install(_, package, task):
        task.report("Unpacking")
        pip_may_end.wait()

    def described(self, package):
        return PackageStatus("missing") if package == TORCH and not pip_may_end.is_set() else status(self, package)

    monkeypatch.setattr(PipPackages, "status", described)
    monkeypatch.setattr(PipPackages, "is_due", lambda _, package, retry: package == TORCH)
    monkeypatch.setattr(PipPackages, "install", install)
    monkeypatch.setattr(shared.installer, "_has_pip", True)
    assert shared.models.preview("llama-fp16", "fp32", {}).runtime == "torch"
    assert shared.models.prepare("llama-fp16", "auto", {}, Task("Loading")).runtime == "ggml"
    assert shared.installer.status(TORCH).state == "deferred"

    class Watched(Task):
        def report(self, detail, fraction=None):
            if detail == "Installing PyTorch. Unpacking":
                pip_may_end.set()

    assert shared.models.prepare("llama-fp16", "fp32", {}, Watched("Loading")).runtime == "torch"
    assert pip_may_end.is_set()
