"""Waits on a GGUF: for a new turn, for a switch, and for a stop."""

import random
import statistics
import time
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

from benchmarks.engine import peers
from benchmarks.engine.files import Subject
from benchmarks.engine.peers import Endpoint
from benchmarks.engine.throughput import STORY, TEXT, plain_speed
from benchmarks.engine.timing import as_chat, ask, by_turns, judge, stream
from benchmarks.report import spread, verdict
from loadstone.engine.runtime import CPU_STEP

WORDS = [word for word in TEXT.split() if word.isalpha() and word.islower() and len(word) < 6]  # a token each


def unseen_text(tokens: int) -> str:
    return " ".join(random.choices(WORDS, k=tokens))


def turn(subject: Subject) -> int:
    """The first token of a short new turn in a chat of 2,000 tokens, against reading that chat cold."""
    with peers.loadstone(subject.gguf.parent) as server:
        own, figures = peers.loaded(server, subject.gguf.name), dict[str, list[float]]()
        for _ in range(3):
            chat = as_chat(unseen_text(1970))
            cold = stream(own, chat, 8)
            following = (
                f"{chat}{cold.text}<|im_end|>\n<|im_start|>user\nTell me more.<|im_end|>\n<|im_start|>assistant\n"
            )
            for name, wait in (("cold", cold.wait), ("a new turn", stream(own, following, 1).wait)):
                figures.setdefault(name, []).append(wait)
    for name, values in figures.items():
        print(f"  {name:34}{spread(values, 2)} s")
    return judge(figures, "a new turn", "cold", most=0.1)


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
