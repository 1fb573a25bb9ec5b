"""The repack's memory and time, on random-weight Llamas of TinyLlama's shape at half and at full depth."""

import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.large_models import LAYERS, VOCABULARY, WIDTH, make_model
from benchmarks.report import print_machine, verdict
from loadstone.units import format_bytes, format_count
from scripts.harness import Server

LARGEST_IN_FP32 = VOCABULARY * WIDTH * 4
MEMORY_TARGET, GROWTH_TARGET = 3.0, 1.3


def watched_load(server: Server, name: str) -> tuple[float, float, int]:
    """The load's seconds; and the seconds and peak resident memory of its repack process, if it had one."""
    started, seen, peak = time.perf_counter(), list[float](), 0
    with ThreadPoolExecutor() as pool:
        load = pool.submit(server.load, name)
        while not load.done():
            for child in psutil.Process(server.process.pid).children():
                with suppress(psutil.Error, OSError, IndexError):
                    if child.cmdline()[-1] == "repack":
                        seen.append(time.perf_counter())
                        # Linux keeps the peak itself, so none can fall between two looks.
                        peak = 1024 * int(Path(f"/proc/{child.pid}/status").read_text().split("VmHWM:")[1].split()[0])
            time.sleep(0.02)
    if load.result()["runtime"] != "ggml":
        raise RuntimeError(load.result()["reason"])
    seconds = time.perf_counter() - started
    server.unload()
    return seconds, seen[-1] - seen[0] if seen else 0, peak


def main(home: Path) -> int:
    print_machine()
    peaks, growths, repacked_again = [], [], False
    with Server(home, "--no-starter") as server:
        for kind in ("fp16", "gptq", "awq"):
            costs = []
            for layers in (LAYERS // 2, LAYERS):
                make_model(server.models / kind, kind, layers)
                parameters = server.http.get(f"/v1/models/{kind}").json()["parameters"]
                (first, repack, peak), (second, _, again) = watched_load(server, kind), watched_load(server, kind)
                print(
                    f"{kind} {format_count(parameters):>5}: repack {repack:.1f} s, {format_bytes(peak)} at its peak; "
                    f"first load {first:.1f} s, second {second:.1f} s"
                )
                costs.append(repack / parameters)
                peaks.append(peak / LARGEST_IN_FP32)
                repacked_again |= bool(again)
                for folder in (server.models / kind, home / "data" / "cache"):
                    shutil.rmtree(folder)
            growths.append(costs[1] / costs[0])
    return (
        verdict(f"Peak memory {max(peaks):.2f} times the largest tensor in fp32", max(peaks) < MEMORY_TARGET)
        | verdict(f"Time for each parameter grows {max(growths):.2f} times with depth", max(growths) < GROWTH_TARGET)
        | verdict("The second load reads the cache", not repacked_again)
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        raise SystemExit(main(Path(scratch)))
