"""Ollama's stores: written by Ollama itself, or layer by layer for what it would never write."""

import hashlib
import json
import shutil
import subprocess
from contextlib import contextmanager, suppress

import httpx2
import pytest

from scripts.harness import free_port
from tests.support.client import wait_until


class Ollama:
    def __init__(self, program, home):
        url = f"http://127.0.0.1:{free_port()}"
        self.environment = {"HOME": str(home), "OLLAMA_HOST": url, "OLLAMA_NO_CLOUD": "1"}
        self.http = httpx2.Client(base_url=url, timeout=120, trust_env=False)
        self.store, self._program, self._home = home / ".ollama" / "models", program, home

    def create(self, name, modelfile):
        (path := self._home / "Modelfile").write_text(modelfile)
        command = [self._program, "create", name, "-f", path]
        subprocess.run(command, env=self.environment, check=True, capture_output=True)

    def is_up(self):
        with suppress(httpx2.TransportError):
            return self.http.get("/api/version").is_success


@contextmanager
def running_ollama(home):
    if not (program := shutil.which("ollama")):
        pytest.skip("needs ollama on the PATH")
    ollama = Ollama(program, home)
    with subprocess.Popen([program, "serve"], env=ollama.environment) as process, ollama.http:
        try:
            wait_until(ollama.is_up, 120)
            yield ollama
        finally:
            process.terminate()


def add_blob(store, content):
    """`content` is a file, a text, or what JSON can hold. Returns its digest."""
    if hasattr(content, "read_bytes"):
        data = content.read_bytes()
    else:
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    (store / "blobs" / f"sha256-{(digest := hashlib.sha256(data).hexdigest())}").write_bytes(data)
    return f"sha256:{digest}"


def manifest_of(store, **layers):
    kind = "application/vnd.ollama.image"
    return {"layers": [{"mediaType": f"{kind}.{name}", "digest": add_blob(store, one)} for name, one in layers.items()]}


def add_model(store, name, manifest=None, under="manifests/registry.ollama.ai/library", **layers):
    (path := store / under / name.replace(":", "/")).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(manifest or manifest_of(store, **layers)))
    return path
