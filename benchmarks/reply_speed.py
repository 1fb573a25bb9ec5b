"""Reply speed over HTTP with `auto`, against transformers' `generate` at its best dtype.

Every contender writes the same number of tokens, greedily, from the same prompt, and is timed from its first token to
its last. They take turns, so that a slow spell of the machine falls on all of them.
"""

import ctypes
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.report import print_machine, spread, verdict
from loadstone.hardware import usable_cores
from loadstone.runtimes.llama_cpp.binding import llama as llama_cpp
from scripts.harness import STARTER, Server, link_starter

MESSAGES: Any = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]
NEVER_END = {"0": -100, "1": -100, "2": -100}  # the starter model's ends of turn, as `min_new_tokens` bars them
# Each token reads all the weights, so memory speed is the limit, and the bare loop shows the ceiling.
TOKENS, ROUNDS, TARGET = 96, 7, 3.0


def speed(times: list[float]) -> float:
    return (TOKENS - 1) / (times[-1] - times[0])


def over_http(server: Server, soft_prompt: str | None = None) -> float:
    times, counted = [], 0
    for chunk in server.client.chat.completions.create(
        model="", messages=MESSAGES, max_tokens=TOKENS, temperature=0, stream=True,
        stream_options={"include_usage": True}, logit_bias=NEVER_END,
        extra_body={"soft_prompt": soft_prompt, "speculation": False},
    ):  # fmt: skip
        if chunk.usage:
            counted = chunk.usage.completion_tokens
        elif chunk.choices[0].delta.content:
            times.append(time.perf_counter())
    if counted != TOKENS:
        raise RuntimeError(f"The reply had {counted} tokens, not {TOKENS}.")
    return speed(times)


class Clock:
    """A streamer for `generate`, which hands it the prompt first."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]


def with_generate(model: Any, prompt: list[int]) -> float:
    clock, ids = Clock(), torch.tensor([prompt], device=model.device)
    model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS,
        streamer=clock,
    )  # fmt: skip
    return speed(clock.times)


def bare_loop(path: Path, prompt: list[int]) -> Callable[[], float]:
    """llama.cpp with nothing around it: the ceiling."""
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    settings = llama_cpp.llama_context_default_params()
    settings.n_threads = settings.n_threads_batch = usable_cores()
    context = llama_cpp.llama_init_from_model(model, settings)
    size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def run() -> float:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
        times, tokens = [], prompt
        for _ in range(TOKENS):
            array = (ctypes.c_int32 * len(tokens))(*tokens)
            llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(array, len(tokens)))
            tokens = [int(np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, -1), (size,)).argmax())]
            times.append(time.perf_counter())
        return speed(times)

    return run


def prompt_tokens(folder: Path) -> list[int]:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return list(tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"])


def compare(variants: Mapping[str, Callable[[], float]], target: float, count: int = ROUNDS) -> int:
    """The first round warms up. A dtype that is a third as fast as another in it runs no more."""
    first = {name: run() for name, run in variants.items()}
    best = max(value for name, value in first.items() if "generate" in name)
    slow = {name for name, value in first.items() if "generate" in name and value < best / 3}
    rounds = [{name: run() for name, run in variants.items() if name not in slow} for _ in range(count)]
    speeds = {name: [first[name]] if name in slow else [one[name] for one in rounds] for name in variants}
    for name, values in speeds.items():
        print(f"{name:26} {spread(values)} tokens/s")
    medians = {name: statistics.median(values) for name, values in speeds.items()}
    ratio = medians["Loadstone over HTTP"] / max(value for name, value in medians.items() if "generate" in name)
    return verdict(f"{ratio:.2f} times generate's best, against a target of {target}", ratio >= target)


def main(home: Path) -> int:
    print_machine()
    link_starter(home / "models")
    folder = home / "models" / STARTER
    prompt = prompt_tokens(folder)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    llama_cpp._logger.set_verbose(False)
    with Server(home) as server:
        print(server.load(STARTER, loader="auto")["route"])
        variants: dict[str, Callable[[], float]] = {"Loadstone over HTTP": partial(over_http, server)}
        for repacked in (home / "data").rglob("*.gguf"):
            variants["bare llama_decode loop"] = bare_loop(repacked, prompt)
        for dtype in ("float32", "bfloat16", "float16"):
            model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
            variants[f"generate, {dtype}"] = partial(with_generate, model, prompt)
        return compare(variants, TARGET)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        raise SystemExit(main(Path(scratch)))
