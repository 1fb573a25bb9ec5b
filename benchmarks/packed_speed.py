"""Reply speed of GPTQ and AWQ checkpoints over HTTP with `auto`, against transformers with GPTQModel at its best dtype.

The method is that of benchmarks/reply_speed.py. The two checkpoints are made once, and kept in data/benchmarks/.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benchmarks.reply_speed import compare, over_http, prompt_tokens, with_generate
from benchmarks.report import print_machine
from scripts.harness import ROOT, STARTER, Server, link_starter

TARGETS = {"gptq": 5.0, "awq": 4.0}
KEPT = ROOT / "data" / "benchmarks"


def quantized(method: str, home: Path) -> Path:
    folder = KEPT / f"starter-{method}"
    if not folder.is_dir():
        print(f"Quantizing the starter model with {method}. This takes some minutes, once.")
        script, made = Path(__file__).with_name("quantize.py"), KEPT / f".{method}"
        command = [sys.executable, "-P", str(script), method, str(home / "models" / STARTER), str(made)]
        subprocess.run(command, cwd=home, check=True, stdout=subprocess.DEVNULL)
        made.rename(folder)
    return folder


def main(home: Path) -> int:
    print_machine()
    link_starter(home / "models")
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")
    folders = {method: quantized(method, home) for method in TARGETS}
    device, missed = torch.accelerator.current_accelerator(check_available=True) or "cpu", 0
    with Server(home, f"--model-dir={KEPT}") as server:
        for method, folder in folders.items():
            print(server.load(folder.name, loader="auto")["route"])
            variants: dict[str, Callable[[], float]] = {"Loadstone over HTTP": partial(over_http, server)}
            prompt = prompt_tokens(folder)
            for dtype in ("bfloat16", "float16"):  # its fast kernels take nothing else
                model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map={"": device})
                variants[f"generate, {dtype}"] = partial(with_generate, model, prompt)
            missed |= compare(variants, TARGETS[method])
    return missed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        raise SystemExit(main(Path(scratch)))
