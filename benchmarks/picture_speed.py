"""The time to a picture's first token: SmolVLM-256M over HTTP on each runtime, against transformers at its best."""

import io
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import PIL.Image
import torch
from PIL import ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.report import print_machine, spread, verdict
from loadstone.message import Image
from loadstone.pictures import data_url
from scripts.harness import SMOLVLM, Server, link_model

QUESTION, ROUNDS = "What word is written in the picture?", 3


def screenshot(word: str) -> bytes:
    """A new word each time, so that no cache has seen it."""
    picture = PIL.Image.new("RGB", (1280, 640), "white")
    ImageDraw.Draw(picture).text((640, 320), word, "black", ImageFont.load_default(120), anchor="mm")
    picture.save(written := io.BytesIO(), "PNG")
    return written.getvalue()


def over_http(server: Server, name: str, data: bytes, question: str = QUESTION) -> None:
    content = [{"type": "image_url", "image_url": {"url": data_url(Image(data))}}, {"type": "text", "text": question}]
    body = {"model": name, "messages": [{"role": "user", "content": content}], "max_tokens": 1}
    server.http.post("/v1/chat/completions", json=body, timeout=None).raise_for_status()


def with_generate(model: Any, processor: Any, data: bytes) -> None:
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(images=[PIL.Image.open(io.BytesIO(data))], text=[text], return_tensors="pt")
    model.generate(**inputs.to(model.device, model.dtype), max_new_tokens=1)


def seconds(work: Callable[[], None]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main(home: Path, loaders: list[str]) -> int:
    print_machine()
    for name in loaders:
        link_model(SMOLVLM, home / "models" / name)
    folder = home / "models" / loaders[0]
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    variants: dict[str, Callable[[bytes], None]] = {}
    for dtype in ("float32", "bfloat16"):
        model = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype).to(device)
        variants[f"generate, {dtype}"] = partial(with_generate, model, AutoProcessor.from_pretrained(folder))
    with Server(home, "--no-starter", "--no-ui") as server:
        for name in loaders:
            print(f"{name}: {server.load(name, loader=name)['route']}")
            variants[name] = partial(over_http, server, name)
        times: dict[str, list[float]] = {name: [] for name in variants}
        for number in range(ROUNDS):
            data = screenshot(f"HARBOUR {number}")
            for name, ask in variants.items():
                times[name].append(seconds(partial(ask, data)))
        again = {name: seconds(partial(over_http, server, name, data, "Read it out.")) for name in loaders}
    best = min(statistics.median(own) for name, own in times.items() if name not in loaders)
    for name, own in times.items():
        second = f", a second question {again[name]:.2f} s" if name in again else ""
        print(f"{name:20} {spread(own, 2)} s, {best / statistics.median(own):.2f} times as soon{second}")
    return verdict(f"{loaders[0]} at least as soon as transformers", statistics.median(times[loaders[0]]) <= best)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        raise SystemExit(main(Path(scratch), sys.argv[1:] or ["auto", "bf16"]))
