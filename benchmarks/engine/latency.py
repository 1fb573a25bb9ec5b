"""Waits on a GGUF: for a new turn, for a chat from disk, for an attachment, for a switch, and for a stop."""

import random
import statistics
import time
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from playwright.sync_api import expect

from benchmarks.engine import peers
from benchmarks.engine.files import Subject
from benchmarks.engine.peers import Endpoint
from benchmarks.engine.throughput import STORY, plain_speed, unseen_text
from benchmarks.engine.timing import as_chat, ask, by_turns, judge, stream
from benchmarks.report import spread, verdict
from loadstone.engine.runtime import CPU_STEP
from scripts.harness import chromium

HAS_TEXT = "document.querySelector('article.assistant .body')?.textContent.trim()"


def turn(subject: Subject) -> int:
    """The first token of a new turn in a chat of 4,000 tokens, against reading it all. The load is included."""
    with peers.loadstone(subject.gguf.parent) as server:
        own, figures = peers.loaded(server, subject.gguf.name), dict[str, list[float]]()

        def restart() -> None:
            server.stop()
            server.start()

        for _ in range(2 if subject.writes_sense else 1):
            chat = as_chat(unseen_text(3970))
            for name, interruption in {
                "a full read": None, "a new turn": None, "after an unload": server.unload, "after a restart": restart,
            }.items():  # fmt: skip
                if interruption:
                    interruption()
                reply = stream(own, chat, 8)
                figures.setdefault(name, []).append(reply.wait)
                chat += f"{reply.text}<|im_end|>\n<|im_start|>user\nTell me more.<|im_end|>\n<|im_start|>assistant\n"
    for name, values in figures.items():
        print(f"  {name:34}{spread(values, 2)} s")
    return max(judge(figures, name, "a full read", most=0.2) for name in [*figures][1:])


def attachment(subject: Subject) -> int:
    """In Chromium, from Send to the first text, with a file of 1,500 tokens added 20 s before, or not read ahead."""

    def wait(*flags: str) -> float:
        with peers.loadstone(subject.gguf.parent, "--no-spare-worker", *flags) as server:
            server.load(subject.gguf.name)
            (page := browser.new_page()).goto(server.url)
            expect(page.locator("html[data-role]")).to_be_attached(timeout=60_000)
            file: Any = {"name": "notes.txt", "mimeType": "text/plain", "buffer": unseen_text(1500).encode()}
            page.set_input_files("#attach-input", [file])
            added = time.perf_counter()
            page.locator("#draft textarea").press_sequentially("Which word comes first?", delay=100)
            page.wait_for_timeout(0 if flags else (added + 20 - time.perf_counter()) * 1000)
            sent = time.perf_counter()
            page.keyboard.press("Enter")
            page.wait_for_function(HAS_TEXT, polling=20, timeout=120_000)
            seconds = time.perf_counter() - sent
            page.close()
            return seconds

    with chromium() as browser:
        figures = {"read ahead": [wait()], "a full read": [wait("--no-read-ahead")]}
    for name, (seconds,) in figures.items():
        print(f"  {name:34}{seconds:.2f} s")
    return judge(figures, *figures, most=0.2)


def switch(subject: Subject) -> int:
    """From a request for a GGUF that is in the page cache to its first token, with another model loaded."""
    files = [subject.other_gguf, subject.gguf]

    def switching(away: Endpoint, back: Endpoint) -> float:
        stream(away, "Hello", 1)
        time.sleep(0.3)
        return stream(back, "Hello", 1).wait

    with (
        peers.loadstone(subject.gguf.parent, "--limit=loaded_models=1") as single,
        peers.loadstone(subject.gguf.parent) as usual,
        peers.ollama(files) as theirs,
    ):
        variants = {
            name: partial(switching, *(Endpoint(server.port, file.name, 0) for file in files))
            for name, server in (("Loadstone", single), ("Loadstone, if it is still loaded", usual))
        }
        figures = by_turns(variants | {"Ollama": partial(switching, *theirs)}, 7, "s", 3)
    return judge(figures, "Loadstone", "Ollama", most=1)


def stop(subject: Subject) -> int:
    """From closing the connection until none of the worker's threads runs."""

    def stopping(prompt: str, busy_seconds: float) -> float:
        with closing(HTTPConnection("127.0.0.1", own.port)) as connection:
            response = ask(connection, own.model, prompt, 2000, speculation=False, logit_bias={0: -100, 2: -100})
            time.sleep(busy_seconds)
            response.close()
        closed = last_busy = time.perf_counter()
        while time.perf_counter() - last_busy < 0.2:
            last_busy = time.perf_counter() if _is_running(own.pid) else last_busy
            time.sleep(0.001)
        return last_busy - closed

    with peers.loadstone(subject.gguf.parent) as server:
        own = peers.loaded(server, subject.gguf.name)
        step = 1 / plain_speed(own, subject.tokens, speculation=False)
        chunk = statistics.median(stream(own, unseen_text(CPU_STEP), 1).wait for _ in range(3))
        print(f"  A step takes {step * 1000:.0f} ms, and a chunk of a prompt {chunk * 1000:.0f} ms.")
        variants = {
            "during a reply": lambda: stopping(as_chat(STORY), random.uniform(0.3, 0.6)) * 1000,
            "during a prompt": lambda: stopping(unseen_text(2000), random.uniform(0.2, 1.2) * chunk) * 1000,
        }
        figures = by_turns(variants, 9, "ms")
    steps, chunks = (
        [ms / 1000 / unit for ms in figures[name]] for name, unit in zip(figures, (step, chunk), strict=True)
    )
    return verdict(f"  {spread(steps, 2)} steps, at most 1", statistics.median(steps) <= 1) | verdict(
        f"  {spread(chunks, 2)} chunks, at most 1", statistics.median(chunks) <= 1
    )


def _is_running(pid: int) -> bool:
    with suppress(OSError):
        return any(path.read_text().rpartition(") ")[2][0] == "R" for path in Path(f"/proc/{pid}/task").glob("*/stat"))
    return False
