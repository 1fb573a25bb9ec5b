"""Timed requests, by a client that is light enough to share the cores, and rounds in which contenders take turns."""

import json
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse

from benchmarks.engine.peers import Endpoint
from benchmarks.report import spread, verdict

Figures = dict[str, list[float]]


@dataclass(frozen=True)
class Reply:
    sent: float
    first: float
    last: float
    tokens: int
    text: str

    @property
    def speed(self) -> float:
        return (self.tokens - 1) / (self.last - self.first)

    @property
    def wait(self) -> float:
        return self.first - self.sent


def as_chat(message: str) -> str:
    """The starter model's template, written out, so that every contender reads the same tokens."""
    system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
    return f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{message}<|im_end|>\n<|im_start|>assistant\n"


def ask(connection: HTTPConnection, model: str, prompt: str, tokens: int, **more: object) -> HTTPResponse:
    body = {"model": model, "prompt": prompt, "max_tokens": tokens, "temperature": 0, "stream": True, **more}
    body["stream_options"] = {"include_usage": True}
    connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
    if (response := connection.getresponse()).status != 200:
        raise RuntimeError(response.read().decode())
    return response


def stream(endpoint: Endpoint, prompt: str, tokens: int, **more: object) -> Reply:
    with closing(HTTPConnection("127.0.0.1", endpoint.port)) as connection:
        sent = time.perf_counter()
        lines = [(time.perf_counter(), line) for line in ask(connection, endpoint.model, prompt, tokens, **more)]
    chunks = [(at, json.loads(line[5:])) for at, line in lines if line.startswith(b"data: {")]
    if errors := [chunk for _, chunk in chunks if "error" in chunk]:
        raise RuntimeError(f"{endpoint} answered {errors[0]}")
    choices = [(at, chunk["choices"][0]) for at, chunk in chunks if chunk["choices"]]
    texts = [(at, choice["text"]) for at, choice in choices if choice["text"]] or [(choices[0][0], "")]
    counted = [chunk["usage"]["completion_tokens"] for _, chunk in chunks if chunk.get("usage")]
    count = max(counted, default=0) or (tokens if choices[-1][1]["finish_reason"] == "length" else len(texts))
    return Reply(sent, texts[0][0], texts[-1][0], count, "".join(text for _, text in texts))


def by_turns(variants: Mapping[str, Callable[[], float]], rounds: int, unit: str, digits: int = 1) -> Figures:
    """One round warms up. Every other one runs backwards, so that no contender always follows the same one."""
    figures: Figures = {name: [] for name in variants}
    for number in range(rounds + 1):
        for name in list(variants)[:: -1 if number % 2 else 1]:
            figures[name].append(variants[name]())
    for name, values in figures.items():
        del values[0]
        print(f"  {name:34}{spread(values, digits)} {unit}", flush=True)
    return figures


def judge(figures: Figures, name: str, baseline: str, *, least: float = 0, most: float = float("inf")) -> int:
    """By the median of each round's own ratio."""
    ratios = [own / other for own, other in zip(figures[name], figures[baseline], strict=True)]
    target = f"at least {least:.3g}" if least else f"at most {most:.3g}"
    return verdict(f"  {name} / {baseline}: {spread(ratios, 2)}, {target}", least <= statistics.median(ratios) <= most)
