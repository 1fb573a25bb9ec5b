"""One client's wait for a first token beside a stalled reader and a greedy client, against its wait when alone."""

import asyncio
import itertools
import json
import pydoc_data.topics
import random
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx2

from benchmarks.report import print_machine, spread, verdict
from scripts.harness import STARTER, Server, link_starter

TARGET, PATIENCE, ASKED = 3, 20, 9
WORDS = " ".join(pydoc_data.topics.topics.values()).split()
PROMPT_WORDS = (8, 50)
_draw, _numbers = random.Random(0), itertools.count()


def fresh_text(words: int) -> str:
    """No cache has it."""
    start = _draw.randrange(len(WORDS) - words)
    return f"{next(_numbers)}. " + " ".join(WORDS[start : start + words])


ENDLESS = {0: -100, 2: -100}  # the starter model's end tokens
GREEDY: dict[str, Callable[[], dict[str, Any]]] = {
    "n: 128": lambda: {"prompt": fresh_text(20), "n": 128, "max_tokens": 200, "logit_bias": ENDLESS},
    "256 prompts": lambda: {"prompt": [fresh_text(150) for _ in range(256)], "max_tokens": 8},
    "echo, logprobs: 100": lambda: {"prompt": fresh_text(400), "n": 8, "echo": True, "logprobs": 100, "max_tokens": 1},
    "A 10 MiB prompt": lambda: {"prompt": "Some words, and more. " * (10 * 2**20 // 22)},
}


@contextmanager
def stalled_reader(server: Server) -> Iterator[None]:
    body = {"prompt": "Once", "n": 16, "logprobs": 100, "max_tokens": 400, "logit_bias": ENDLESS}
    data = json.dumps(body | {"stream": True}).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nx-api-key: key\r\nContent-Length: {len(data)}\r\n\r\n"
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", server.port))
        client.sendall(head.encode() + data)
        yield


async def first_token_seconds(http: httpx2.AsyncClient, words: int) -> float:
    """`PATIENCE`, if it is refused or does not come by then."""
    body, started = {"prompt": fresh_text(words), "max_tokens": 4, "stream": True}, time.perf_counter()
    with suppress(TimeoutError):
        async with asyncio.timeout(PATIENCE), http.stream("POST", "/v1/completions", json=body) as response:
            async for _ in response.aiter_lines():
                return time.perf_counter() - started if response.is_success else PATIENCE
    return PATIENCE


async def waits(http: httpx2.AsyncClient) -> dict[int, list[float]]:
    found: dict[int, list[float]] = {words: [] for words in PROMPT_WORDS}
    for words in PROMPT_WORDS * ASKED:
        if found[words].count(PATIENCE) < 2:
            await asyncio.sleep(_draw.uniform(0.1, 0.4))
            found[words].append(await first_token_seconds(http, words))
    return found


async def measure(server: Server, other: tuple[str, str]) -> list[float]:
    """`other` signs in as the client that is measured. The greedy one has the key."""
    options: dict[str, Any] = {"base_url": server.url, "timeout": None, "trust_env": False}
    async with (
        httpx2.AsyncClient(auth=other, **options) as http,
        httpx2.AsyncClient(auth=("", "key"), **options) as hog,
    ):

        async def be_greedy(kind: str) -> None:
            while True:
                await hog.post("/v1/completions", json=GREEDY[kind]())

        async def watch_health(seconds: list[float]) -> None:
            while True:
                started = time.perf_counter()
                await http.get("/health")
                seconds.append(time.perf_counter() - started)
                await asyncio.sleep(0.2)

        ratios = []
        for kind in GREEDY:
            quiet, health = await waits(http), list[float]()
            with stalled_reader(server):
                others = asyncio.gather(be_greedy(kind), watch_health(health))
                await asyncio.sleep(2)
                busy = await waits(http)
                others.cancel()
                with suppress(asyncio.CancelledError):
                    await others
            print(f"  {kind}: /health took at most {max(health):.2f} s")
            for words in PROMPT_WORDS:
                ratios.append(statistics.median(busy[words]) / statistics.median(quiet[words]))
                print(
                    f"    {words} words: {spread(busy[words], 3)} s against {spread(quiet[words], 3)}: {ratios[-1]:.2f}"
                )
        return ratios


def main() -> int:
    print_machine()
    ratios = []
    with tempfile.TemporaryDirectory() as home:
        (users := Path(home) / "users.txt").write_text("ada:a\nbob:b")
        link_starter(Path(home) / "models")
        with Server(Path(home), "--api-key=key", f"--gradio-auth-path={users}", "--no-spare-worker") as server:
            server.http.auth = ("", "key")
            server.load(STARTER, loader="llama.cpp")
            for title, other in {"Another person": ("bob", "b"), "A client with the same key": ("", "key")}.items():
                print(title)
                ratios += asyncio.run(measure(server, other))
    return verdict(f"A first token within {TARGET} times its quiet time", max(ratios) <= TARGET)


if __name__ == "__main__":
    sys.exit(main())
