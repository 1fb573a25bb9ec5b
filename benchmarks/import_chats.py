"""A ChatGPT export, imported as the page does it: the time and the memory for each size, and what others feel."""

import json
import random
import statistics
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Any

import psutil

from benchmarks.many_chats import WORDS
from benchmarks.report import print_machine, verdict
from loadstone.units import MIB, format_bytes
from scripts.harness import Server

SIZES = (1_000, 10_000)  # or else the two that are given as arguments
TURNS, TARGET = 6, 1.3


def make_chat(number: int) -> dict[str, Any]:
    """Twelve messages, and a second version of the last."""
    draw, parent = random.Random(number), "root"
    mapping: dict[str, Any] = {parent: {"parent": None, "message": None}}
    for at in range(2 * TURNS + 1):
        is_reply = at % 2 == 1 or at == 2 * TURNS
        content = {"content_type": "text", "parts": [" ".join(draw.choices(WORDS, k=150 if is_reply else 20))]}
        message = {"author": {"role": "assistant" if is_reply else "user"}, "content": content, "recipient": "all"}
        mapping[key := f"{number}-{at}"] = {"parent": parent, "message": message | {"create_time": 1.7e9 + number + at}}
        parent = key if at < 2 * TURNS - 1 else parent
    return {"conversation_id": str(number), "title": f"Chat {number}", "mapping": mapping, "current_node": key}


def write_export(path: Path, count: int) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive, archive.open("conversations.json", "w") as file:
        for number in range(count):
            file.write((", " if number else "[").encode() + json.dumps(make_chat(number)).encode())
        file.write(b"]")


def search_seconds(server: Server) -> float:
    """A request that needs the very database that is being filled."""
    started = time.perf_counter()
    server.http.get("/ui/search?q=zebrafish").raise_for_status()
    return time.perf_counter() - started


def one_import(server: Server, export: Path, expected: str) -> tuple[float, int, list[float]]:
    """Its seconds, the most memory that the server added, and the times of searches meanwhile."""
    process, started = psutil.Process(server.process.pid), time.perf_counter()
    peak = before = process.memory_info().rss
    begun = server.http.post("/ui/import", json={"files": [[export.name, export.stat().st_size]]}).json()
    with export.open("rb") as file:
        while piece := file.read(begun["piece"]):
            address = f"/ui/import/{begun['id']}/piece?at={file.tell() - len(piece)}"
            server.http.post(address, content=piece).raise_for_status()
    waits = [search_seconds(server)]
    while (state := server.http.get("/ui/import").json()).get("running"):
        waits.append(search_seconds(server))
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.1)
    assert expected in state["html"], state["html"]
    return time.perf_counter() - started, peak - before, waits


def main(scratch: Path, sizes: list[int]) -> int:
    print_machine()
    each = []
    for count in sizes:
        write_export(export := scratch / f"export-{count}.zip", count)
        with Server(scratch / str(count), "--no-spare-worker", "--no-starter") as server:
            idle = statistics.median(search_seconds(server) for _ in range(20))
            seconds, memory, waits = one_import(server, export, f"Imported {count:,} chats")
            again, _, _ = one_import(server, export, f"{count:,} chats were here already")
        each.append(seconds / count)
        print(
            f"{count:,} chats ({format_bytes(export.stat().st_size)} zipped): {seconds:.1f} s, and {again:.1f} s a "
            f"second time; {memory / MIB:.0f} MiB more memory. A search meanwhile: {statistics.median(waits) * 1e3:.0f}"
            f" ms, at worst {max(waits) * 1e3:.0f}, against {idle * 1e3:.0f} ms when idle"
        )
    ratio = each[-1] / each[0]
    return verdict(f"Each chat takes {ratio:.2f} times as long in the larger, against {TARGET}", ratio <= TARGET)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        raise SystemExit(main(Path(folder), [*map(int, sys.argv[1:])] or [*SIZES]))
