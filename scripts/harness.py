"""A real Loadstone and a real browser, for the tests and the benchmarks."""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

import httpx2
import openai
import psutil
from huggingface_hub import snapshot_download
from playwright.sync_api import Browser, sync_playwright

from loadstone.chat.store.chats import ChatStore

ROOT = Path(__file__).resolve().parents[1]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
STARTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROGRAM = (sys.executable, "-m", "loadstone")


def link_starter(model_dir: Path) -> None:
    """Put the starter model in a model folder, by way of the Hugging Face cache."""
    link_model(STARTER, model_dir / STARTER)


def link_model(repository: str, folder: Path) -> None:
    snapshot = Path(snapshot_download(repository, allow_patterns=["*.json", "model.safetensors"]))
    shutil.copytree(snapshot, folder, copy_function=_link_or_copy)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(os.path.realpath(source), target)
    except OSError:
        shutil.copy(source, target)


def add_exchange(store: ChatStore, chat_id: str, text: str) -> int:
    """A message at a stored chat's end, with an empty reply to it. Returns the reply's id."""
    with store.tree(chat_id) as tree:
        reply = tree.add(tree.add(tree.head, "user", text), "assistant", "", "streaming")
        tree.move_head(reply, touched=True)
        return reply


def role_of(process: psutil.Process) -> str:
    """Such as "model". Only Linux has forks, whose command line is the spare worker's."""
    return str(process.name().removeprefix("lds ") if sys.platform == "linux" else process.cmdline()[-1])


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def command(home: Path, *arguments: str, program: Sequence[str] = _PROGRAM) -> list[str]:
    """`loadstone`, with its folders under `home`. They come first, so that the arguments can add model folders."""
    folders = {"model": "models", "softprompt": "softprompts", "lora": "loras", "data": "data"}
    folders["extension"] = "extensions"
    words = [*takewhile(lambda word: not word.startswith("-"), arguments)]
    flags = [f"--{flag}-dir={home / name}" for flag, name in folders.items()]
    flags.append(f"--apps-home={home}")  # and never the models of whoever runs this
    return [*program, *words, *flags, *arguments[len(words) :]]


def command_environment() -> dict[str, str]:
    path = os.pathsep.join(filter(None, (str(ROOT / "modules"), os.environ.get("PYTHONPATH"))))
    return {**os.environ, "PYTHONPATH": path}


def run_command(home: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command(home, *arguments), env=command_environment(), capture_output=True, text=True)


class Server:
    """Keeps its folders under `home`, and its port from one start to the next."""

    def __init__(
        self, home: Path, *flags: str, environment: Mapping[str, str] | None = None, program: Sequence[str] = _PROGRAM
    ) -> None:
        self.home, self.flags, self.port, self._program = home, flags, free_port(), program
        self.url = f"http://127.0.0.1:{self.port}"
        self.log, self.models = home / "server.log", home / "models"
        self.http = httpx2.Client(base_url=self.url, timeout=240, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=240)
        self.environment = {**command_environment(), **(environment or {})}
        for name in ("models", "softprompts"):
            (home / name).mkdir(parents=True, exist_ok=True)

    def launch(self, arguments: Sequence[str]) -> "subprocess.Popen[bytes]":
        with self.log.open("ab") as log:
            return subprocess.Popen([*self._program, *arguments], stdout=log, stderr=log, env=self.environment)

    def start(self) -> Self:
        self.log.touch()
        flags = "--no-install", f"--listen-port={self.port}", *self.flags
        self.process = self.launch(command(self.home, *flags, program=()))
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.http.get("/health").raise_for_status()
                return self
            except httpx2.TransportError:
                time.sleep(0.1)
        self.kill()
        raise RuntimeError(f"The server did not start:\n{self.log.read_text()}")

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(20)
        finally:
            self.kill()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def try_load(self, name: str, **args: object) -> httpx2.Response:
        return self.http.post("/v1/internal/model/load", json={"model_name": name, "args": args})

    def load(self, name: str, **args: object) -> Any:
        response = self.try_load(name, **args)
        if response.is_error:
            raise RuntimeError(response.text)
        return response.json()

    def unload(self) -> None:
        self.http.post("/v1/internal/model/unload").raise_for_status()

    def info(self) -> Any:
        return self.http.get("/v1/internal/model/info").json()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()


def system_chromium() -> str | None:
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextmanager
def chromium() -> Iterator[Browser]:
    """The system's Chromium, or else the one that Playwright has installed."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=system_chromium())
        try:
            yield browser
        finally:
            browser.close()
