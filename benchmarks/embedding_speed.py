"""Texts a second from /v1/embeddings and /v1/rerank, against sentence-transformers in this process.

It needs `pip install sentence-transformers`, which is not among the project's requirements.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download

from benchmarks.report import print_machine, spread, verdict
from scripts.harness import Server

TARGET = 0.9
EMBEDDERS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
RERANKER, QUERY = "cross-encoder/ms-marco-MiniLM-L6-v2", "Who kept the light burning?"
LENGTHS = {"sentences": (5, 30), "passages": (40, 160)}  # in words


def make_texts(count: int, fewest: int, most: int) -> list[str]:
    words, chance = (Path(__file__).parent / "data" / "lighthouse.txt").read_text("utf-8").split(), random.Random(0)
    starts = (chance.randrange(len(words)) for _ in range(count))
    return [" ".join((words * 9)[start : start + chance.randint(fewest, most)]) for start in starts]


def over_http(server: Server, name: str, texts: list[str]) -> Any:
    if name != RERANKER:
        return [one.embedding for one in server.client.embeddings.create(model=name, input=texts).data]
    body = {"model": name, "query": QUERY, "documents": texts, "raw_scores": True}
    results = server.http.post("/v1/rerank", json=body).raise_for_status().json()["results"]
    return [one["relevance_score"] for one in sorted(results, key=lambda one: one["index"])]


def reference(name: str, folder: str) -> Callable[[list[str]], Any]:
    from sentence_transformers import CrossEncoder, SentenceTransformer  # type: ignore[import-not-found]

    if name != RERANKER:
        return partial(SentenceTransformer(folder).encode, normalize_embeddings=True)
    model = CrossEncoder(folder)
    return lambda texts: model.predict([(QUERY, text) for text in texts])


def measure(server: Server, name: str, options: argparse.Namespace) -> bool:
    folder = snapshot_download(name, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["onnx/*"])
    (server.models / name).parent.mkdir(exist_ok=True)
    (server.models / name).symlink_to(folder, target_is_directory=True)
    info = server.load(name, loader=options.loader)
    print(f"\n{name}: {info['route']}, on {info['device']}. {info['reason']}")
    ways: list[Callable[[list[str]], Any]] = [partial(over_http, server, name), reference(name, folder)]
    met = True
    for kind, lengths in LENGTHS.items():
        texts, rates = make_texts(options.texts, *lengths), (list[float](), list[float]())
        ours, theirs = (np.array(way(texts[:8])) for way in ways)  # which also warms them up
        for _ in range(options.rounds):
            for way, own in zip(ways, rates, strict=True):
                started = time.perf_counter()
                way(texts)
                own.append(len(texts) / (time.perf_counter() - started))
        ratios = [one / other for one, other in zip(*rates, strict=True)]
        off_by = float(np.abs(ours - theirs).max())
        print(f"  {kind}: {spread(rates[0])} a second, against {spread(rates[1])}. Ratio {spread(ratios, 2)}")
        print(f"    The largest difference in a value: {off_by:.4f}")
        met &= statistics.median(ratios) >= TARGET
    server.http.post("/v1/internal/model/unload", json={"model_name": name}).raise_for_status()
    return met


def main(home: Path) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*EMBEDDERS, RERANKER])
    parser.add_argument("--loader", default="auto")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print_machine()
    with Server(home, "--no-starter", "--no-ui", "--no-spare-worker") as server:
        met = [measure(server, name, options) for name in options.models]
    return verdict(f"At least {TARGET} times sentence-transformers' rate", all(met))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        raise SystemExit(main(Path(scratch)))
