"""The first run of a fresh clone, with no compiler on the PATH, against that of release 0.1.0.

It measures the time to the first reply, the size of .venv then, and the lines printed. Both use pip's cache as it is.
"""

import argparse
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2
import psutil

from benchmarks.report import print_machine, verdict
from loadstone.install.releases import TAG, this_machine, ways_for
from loadstone.installed import MIRROR
from scripts.harness import ROOT, free_port

RELEASE = "9f83b3f"
_LONGEST_SECONDS = 3600


@dataclass(frozen=True)
class Outcome:
    seconds: float
    size: int
    lines: list[str]
    route: str


def pack(libraries: Path, mirror: Path, clone: Path) -> None:
    """As llama.cpp's release workflow does on Linux. The clone then pins these hashes in place of the release's."""
    pins = clone / "modules/loadstone/install/releases.py"
    for way in ways_for(this_machine())[0]:
        if way.name == "CPU" or any(libraries.glob(f"*ggml-{way.name.lower()}.*")):
            with tarfile.open(path := mirror / way.archives[0].name, "w:gz", compresslevel=6) as tar:
                for file in libraries.iterdir():
                    if way.needs_gpu or not re.search("vulkan|cuda", file.name):
                        tar.add(file, f"llama-{TAG}/{file.name}")
            digest = hashlib.sha256(path.read_bytes()).hexdigest()
            pins.write_text(pins.read_text().replace(way.archives[0].sha256, digest))


def first_run(clone: Path, variables: dict[str, str]) -> Outcome:
    (tools := clone.with_name(f"{clone.name}-path")).mkdir()
    if nvidia_smi := shutil.which("nvidia-smi"):
        (tools / "nvidia-smi").symlink_to(nvidia_smi)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    environment |= {"PATH": str(tools), "HF_HOME": str(clone / "data" / "hub"), **variables}
    port, log = free_port(), clone.with_suffix(".log")
    python = Path(sys.base_prefix) / "bin" / "python3"
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}
    with log.open("wb") as output, httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
        started = time.monotonic()
        server = psutil.Popen(
            [python, "server.py", f"--listen-port={port}"], cwd=clone, env=environment, stdout=output, stderr=output
        )
        try:
            while server.poll() is None and time.monotonic() - started < _LONGEST_SECONDS:
                with suppress(httpx2.TransportError):
                    if client.post("/v1/chat/completions", json=body, timeout=_LONGEST_SECONDS).is_success:
                        seconds, info = time.monotonic() - started, client.get("/v1/internal/model/info").json()
                        break
                time.sleep(0.2)
            else:
                sys.exit(f"There was no reply:\n{log.read_text()}")
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in (*server.children(recursive=True), server):
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            server.wait()
    size = sum(path.lstat().st_size for path in (clone / ".venv").rglob("*"))
    return Outcome(seconds, size, log.read_text().splitlines(), f"{info['runtime']} on {info['device']}")


def clone_of(commit: str, folder: Path) -> Path:
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, folder], check=True)
    subprocess.run(["git", "checkout", "--quiet", commit], cwd=folder, check=True)
    return folder


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libraries", type=Path, help="pack this build of llama.cpp, and serve it as the release")
    flags = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        now, variables = clone_of("HEAD", Path(folder, "now")), {}
        if flags.libraries:
            (mirror := Path(folder, "mirror")).mkdir()
            pack(flags.libraries, mirror, now)
            server = ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=str(mirror)))
            threading.Thread(target=server.serve_forever, daemon=True).start()
            variables[MIRROR] = f"http://127.0.0.1:{server.server_port}"
        new = first_run(now, variables)
        print(*new.lines, sep="\n", flush=True)
        old = first_run(clone_of(RELEASE, Path(folder, "release")), {})
    for name, one in (("0.1.0", old), ("now", new)):
        print(f"{name:6} {one.seconds:5.0f} s {one.size / 1e9:5.2f} GB {len(one.lines):4} lines   {one.route}")
    return max(
        verdict(f"Under half of the time ({new.seconds / old.seconds:.2f})", new.seconds < old.seconds / 2),
        verdict("Under 1.5 GB", new.size < 1.5e9),
        verdict("Under 40 lines", len(new.lines) < 40),
        verdict("On llama.cpp", new.route.startswith("ggml")),
    )


if __name__ == "__main__":
    sys.exit(main())
