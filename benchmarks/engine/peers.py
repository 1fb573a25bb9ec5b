"""Loadstone and its peers, each serving the same files on loopback with the same threads and context."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2
import psutil

from loadstone.hardware import usable_cores
from loadstone.runtimes.llama_cpp.libraries import library_folder
from scripts.harness import Server, free_port

CONTEXT = 8192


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
def llama_server(file: Path, *more: str) -> Iterator[Endpoint]:
    """On the very libraries that Loadstone uses, with its usual settings but for one context that 8 slots share."""
    port, ours = free_port(), library_folder()
    flags = f"--port {port} --threads {usable_cores()} --ctx-size {CONTEXT} --parallel 8 --kv-unified --gpu-layers 0"
    words = [program("llama-server"), "--model", str(file), *flags.split(), *more]
    with _serving(words, port, {"LD_LIBRARY_PATH": str(ours)}) as pid:
        mapped = {Path(one.path) for one in psutil.Process(pid).memory_maps() if "libggml" in one.path}
        if {path.parent for path in mapped} != {ours.resolve()}:
            raise SystemExit("That llama-server has other libraries than Loadstone. docs/benchmarks.md has the cure.")
        yield Endpoint(port, file.name, pid)


@contextmanager
def ollama(files: Sequence[Path]) -> Iterator[list[Endpoint]]:
    port, path = free_port(), program("ollama")
    with TemporaryDirectory() as home:
        environment = {"HOME": home, "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
        environment |= {"OLLAMA_NUM_PARALLEL": "1", "OLLAMA_MAX_LOADED_MODELS": "1", "OLLAMA_KEEP_ALIVE": "1h"}
        settings = {"num_thread": usable_cores(), "num_ctx": CONTEXT, "num_gpu": 0, "repeat_penalty": 1}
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
