"""The repack's memory and time, on random-weight Llamas of TinyLlama's shape at half and at full depth."""

import json
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from safetensors.numpy import save_file

from benchmarks.report import print_machine, verdict
from loadstone.units import format_bytes, format_count
from scripts.harness import ROOT, Server

VOCABULARY, WIDTH, INNER, KV_WIDTH, GROUP, LAYERS = 32000, 2048, 5632, 256, 128, 22
LARGEST_IN_FP32 = VOCABULARY * WIDTH * 4
MEMORY_TARGET, GROWTH_TARGET = 3.0, 1.3
LINEARS = {
    "self_attn.q_proj": (WIDTH, WIDTH), "self_attn.k_proj": (KV_WIDTH, WIDTH), "self_attn.v_proj": (KV_WIDTH, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH), "mlp.gate_proj": (INNER, WIDTH), "mlp.up_proj": (INNER, WIDTH),
    "mlp.down_proj": (WIDTH, INNER),
}  # fmt: skip


def make_model(folder: Path, kind: str, layers: int) -> None:
    random = np.random.default_rng(0)

    def floats(*shape: int) -> Any:
        return (random.standard_normal(shape, np.float32) * 0.02).astype(np.float16)

    def words(*shape: int) -> Any:
        return random.integers(-(2**31), 2**31, shape, np.int32)

    block = {f"{norm}_layernorm.weight": np.ones(WIDTH, np.float16) for norm in ("input", "post_attention")}
    for name, (outputs, inputs) in LINEARS.items():
        scales, zeros = np.abs(floats(inputs // GROUP, outputs)) / 8, words(inputs // GROUP, outputs // 8)
        parts = {
            "fp16": {"weight": floats(outputs, inputs)},
            "gptq": {"qweight": words(inputs // 8, outputs), "scales": scales, "qzeros": zeros * 0 + 0x77777777},
            "awq": {"qweight": words(inputs, outputs // 8), "scales": scales, "qzeros": zeros},
        }
        block |= {f"{name}.{suffix}": values for suffix, values in parts[kind].items()}
    tensors = {f"model.layers.{layer}.{name}": values for layer in range(layers) for name, values in block.items()}
    tensors |= {f"{name}.weight": floats(VOCABULARY, WIDTH) for name in ("model.embed_tokens", "lm_head")}
    folder.mkdir()
    save_file(tensors | {"model.norm.weight": np.ones(WIDTH, np.float16)}, folder / "model.safetensors")
    config = {"model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": INNER,
              "num_hidden_layers": layers, "num_attention_heads": 32, "num_key_value_heads": 4}  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(ROOT / "tests/data/checkpoints/llama-fp16/tokenizer.json", folder)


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
