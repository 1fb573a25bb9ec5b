"""Loadstone and its peers, each serving the same files on loopback with the same threads and context."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2

from loadstone.hardware import usable_cores
from scripts.harness import Server, free_port

CONTEXT = 8192
_PYTHON_SERVER = "import loadstone.runtimes.llama_cpp, llama_cpp.server.__main__ as server; server.main()"


@dataclass(frozen=True)
class Endpoint:
    port: int
    model: str
    pid: int


def program(name: str) -> str:
    if not (path := shutil.which(name)):
        raise SystemExit(f"{name} is not on the PATH. docs/benchmarks.md says how to install the peers.")
    return path


@contextmanager
def loadstone(folder: Path, *flags: str, gpu: bool = False) -> Iterator[Server]:
    flags = flags if gpu else (*flags, "--cpu")
    with TemporaryDirectory() as home, Server(Path(home), f"--model-dir={folder}", *flags) as server:
        yield server


def loaded(server: Server, name: str, **options: object) -> Endpoint:
    return Endpoint(server.port, name, server.load(name, **options)["worker_pid"])


@contextmanager
def llama_server(file: Path, slots: int = 1) -> Iterator[Endpoint]:
    port = free_port()
    flags = f"--port {port} --threads {usable_cores()} --ctx-size {CONTEXT} --parallel {slots} --gpu-layers 0"
    with _serving([program("llama-server"), "--model", str(file), *flags.split()], port) as pid:
        yield Endpoint(port, file.name, pid)


@contextmanager
def python_server(file: Path) -> Iterator[Endpoint]:
    """It has no slots: requests take turns."""
    port, threads = free_port(), usable_cores()
    flags = f"--host 127.0.0.1 --port {port} --n_threads {threads} --n_threads_batch {threads} --n_ctx {CONTEXT}"
    flags += " --logits_all false --interrupt_requests false --verbose false"
    with _serving([sys.executable, "-c", _PYTHON_SERVER, "--model", str(file), *flags.split()], port) as pid:
        yield Endpoint(port, file.name, pid)


@contextmanager
def ollama(files: Sequence[Path], slots: int = 1) -> Iterator[list[Endpoint]]:
    port, path = free_port(), program("ollama")
    with TemporaryDirectory() as home:
        environment = {"HOME": home, "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
        environment |= {"OLLAMA_NUM_PARALLEL": str(slots), "OLLAMA_MAX_LOADED_MODELS": "1", "OLLAMA_KEEP_ALIVE": "1h"}
        settings = {"num_thread": usable_cores(), "num_ctx": CONTEXT // slots, "num_gpu": 0, "repeat_penalty": 1}
        with _serving([path, "serve"], port, environment) as pid:
            for file in files:
                lines = [
                    f"FROM {file}",
                    'TEMPLATE "{{ .Prompt }}"',
                    *(f"PARAMETER {k} {v}" for k, v in settings.items()),
                ]
                Path(home, "Modelfile").write_text("\n".join(lines))
                subprocess.run([path, "create", file.stem], cwd=home, env=environment, check=True, capture_output=True)
            yield [Endpoint(port, file.stem, pid) for file in files]


@contextmanager
def _serving(words: list[str], port: int, environment: Mapping[str, str] | None = None) -> Iterator[int]:
    quiet = subprocess.DEVNULL
    with subprocess.Popen(words, env={**os.environ, **(environment or {})}, stdout=quiet, stderr=quiet) as process:
        try:
            while process.poll() is None:
                with suppress(httpx2.TransportError):
                    if httpx2.get(f"http://127.0.0.1:{port}/v1/models", trust_env=False).is_success:
                        break
                time.sleep(0.2)
            else:
                raise RuntimeError(f"This did not start: {' '.join(words)}")
            yield process.pid
        finally:
            process.terminate()
