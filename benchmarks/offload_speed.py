"""flexgen against accelerate's disk offload, on a 1.1B model with a third of its weights as the budget.

It runs with the file in the page cache, and again with the file's pages dropped from it throughout, as on a machine
that has no memory to cache it in. That part needs Linux.
"""

import os
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import psutil

from benchmarks.large_models import TINY, make_model, workers_peak, write
from benchmarks.report import print_machine, spread, verdict
from loadstone.units import MIB, format_bytes
from scripts.harness import Server

ROUNDS, TOKENS, STREAMS, CONTEXT, TARGET = 3, 8, 8, 512, 1.5
VARIANTS = {"accelerate": {"loader": "fp16", "disk": "on"}, "flexgen": {"loader": "flexgen"}}


@contextmanager
def uncached(path: Path) -> Iterator[None]:
    """Pages that are in use stay. Those read ahead may go too soon: the bytes that each step reads show how many."""
    descriptor, done = os.open(path, os.O_RDONLY), threading.Event()
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def drop() -> None:
        while not done.wait(0.25):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    thread = threading.Thread(target=drop)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        os.close(descriptor)


def speed(server: Server, prompts: int = 1) -> tuple[float, float]:
    """Tokens a second, and the bytes that each step read from the disk. A prompt of one token is a step like any."""
    worker = psutil.Process(server.info()["worker_pid"])
    read, started = worker.io_counters().read_bytes, time.perf_counter()
    write(server, 1, TOKENS, prompts)
    return prompts * TOKENS / (time.perf_counter() - started), (worker.io_counters().read_bytes - read) / TOKENS


def main(home: Path) -> int:
    print_machine()
    speeds, reads, peaks = defaultdict(list), defaultdict(list), defaultdict(list)
    with Server(home, "--no-starter", "--cpu", f"--model-dir={TINY}") as server:
        make_model(server.models / "large", "fp16")
        file = server.models / "large" / "model.safetensors"
        os.sync()
        budget = file.stat().st_size // 3
        shared = {"cpu_memory": f"{budget // MIB}MiB", "context_length": CONTEXT}
        server.load("llama-fp16", loader="fp16")
        write(server, 2, 2)
        idle = workers_peak(server)
        for round_ in range(ROUNDS):
            for name, args in VARIANTS.items():
                server.load("large", **args, **shared)
                write(server, 1, 2)
                for condition, prompts in (("cached", 1), (f"cached, {STREAMS} requests", STREAMS), ("uncached", 1)):
                    with uncached(file) if condition == "uncached" else nullcontext():
                        rate, read = speed(server, prompts)
                    speeds[condition, name].append(rate)
                    reads[condition, name].append(read)
                if round_ == 0:
                    write(server, CONTEXT - 2, 2)
                peaks[name].append(workers_peak(server) - idle)
    status = 0
    for (condition, name), rates in speeds.items():
        from_disk = format_bytes(statistics.median(reads[condition, name]))
        print(f"{name:>10}, {condition}: {spread(rates, 2)} tokens/s, {from_disk} from the disk for each step")
    for name, own in peaks.items():
        status |= verdict(f"{name} peaks at {format_bytes(max(own))} of {format_bytes(budget)}", max(own) <= budget)
    for condition in dict.fromkeys(condition for condition, _ in speeds):
        ratio = statistics.median(speeds[condition, "flexgen"]) / statistics.median(speeds[condition, "accelerate"])
        # With the file cached, most of a step is the same arithmetic on both sides, and more so in a batch.
        status |= verdict(f"flexgen is {ratio:.2f} times as fast, {condition}", ratio >= TARGET)
    return status


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        raise SystemExit(main(Path(scratch)))
