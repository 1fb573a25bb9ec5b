"""The torch runtime against transformers by itself."""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.engine import peers
from benchmarks.engine.files import Subject
from benchmarks.engine.timing import by_turns, judge
from benchmarks.report import spread
from loadstone.hardware import usable_cores
from scripts.harness import Server

PROMPT = list(range(100, 140))
DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
COLD_START = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
AutoTokenizer.from_pretrained(sys.argv[1])
with torch.inference_mode():
    AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float16")(torch.tensor([[100]]))
print(flush=True)
"""


def _seconds(server: Server, model: str, prompt: list[int], tokens: int) -> float:
    body = {"model": model, "prompt": prompt, "max_tokens": tokens, "temperature": 0, "speculation": False}
    started = time.perf_counter()
    reply = server.http.post("/v1/completions", json=body | {"logit_bias": {0: -100, 2: -100}}).raise_for_status()
    if reply.json()["usage"]["completion_tokens"] != tokens:
        raise RuntimeError(reply.text)
    return time.perf_counter() - started


class _Clock(list[float]):
    """A streamer for `generate`, which hands it the prompt first."""

    def put(self, _: object) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        del self[0]


def _generate(model: Any, tokens: int) -> float:
    clock, ids = _Clock(), torch.tensor([PROMPT], device=model.device)
    model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens,
        streamer=clock,
    )  # fmt: skip
    return (tokens - 1) / (clock[-1] - clock[0])


def generate(subject: Subject) -> int:
    """Reply speed against `generate`, on any GPU. Loadstone's is a whole request's, with its prompt in the cache."""
    device = torch.accelerator.current_accelerator(check_available=True)
    missed, name, tokens = 0, subject.folder.name, 96 if device else subject.tokens // 4
    with peers.loadstone(subject.folder.parent, "--limit=loaded_models=1", gpu=True) as server:
        for loader, dtype in DTYPES.items():
            server.load(name, loader=loader)
            model = AutoModelForCausalLM.from_pretrained(subject.folder, dtype=dtype).to(device or "cpu")
            variants: dict[str, Callable[[], float]] = {
                loader: lambda: tokens / _seconds(server, name, PROMPT, tokens),
                "generate": partial(_generate, model, tokens),
            }
            # Both sides call the same matrix products. In 16 bits those are most of a token, so little can be saved.
            least = 1.25 if loader == "fp32" else 1
            missed |= judge(by_turns(variants, 5, "tokens/s"), loader, "generate", least=least)
    return missed


def beside_a_busy_program(subject: Subject) -> int:
    """Reply speed in float16 while another program keeps a core busy, against that with all the threads."""
    name, tokens, speeds = subject.folder.name, subject.tokens // 2, dict[str, list[float]]()
    with peers.loadstone(subject.folder.parent) as server:
        for title, threads in (("measured threads", None), ("all threads", usable_cores())):
            server.load(name, loader="fp16", threads=threads)
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
                try:
                    speeds[title] = [tokens / _seconds(server, name, PROMPT[:1], tokens) for _ in range(4)][1:]
                finally:
                    busy.kill()
            print(f"  {title:34}{spread(speeds[title])} tokens/s")
    return judge(speeds, *speeds, least=1)


def torch_switch(subject: Subject) -> int:
    """From a GGUF to a float16 model's first token, against a new Python that loads it with transformers."""

    def switching() -> float:
        server.load(subject.gguf.name)
        return _seconds(server, subject.folder.name, PROMPT[:1], 1)

    def cold() -> float:
        started, words = time.perf_counter(), [sys.executable, "-c", COLD_START, str(subject.folder)]
        with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            if not (process.stdout and process.stdout.readline()):
                raise RuntimeError("transformers could not load it.")
            return time.perf_counter() - started

    with peers.loadstone(subject.gguf.parent, "--limit=loaded_models=1") as server:
        server.load(subject.folder.name, loader="fp16")
        figures = by_turns({"Loadstone": switching, "a cold start": cold}, 3, "s", 2)
    return judge(figures, "Loadstone", "a cold start", most=1 / 3)
