"""Each loader's estimate beside its worker's peak, above that of the same loader with a tiny model.

Arguments choose among the cases, by name.
"""

import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.large_models import TINY, drop_from_page_cache, make_model, make_rwkv, workers_peak, write
from benchmarks.report import print_machine, verdict
from loadstone.models.loaders.options import ALL_OPTIONS
from loadstone.models.loaders.registry import find_loader
from loadstone.units import MIB
from scripts.harness import Server

CONTEXT, TARGET = 256, 0.10
IDLE = {"fp16": "llama-fp16", "gptq": "llama-gptq-4bit-g32", "awq": "llama-awq-gemm", "rwkv.pth": "tiny.pth"}
CASES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "llama.cpp": ("fp16", "llama.cpp", {}),
    "llama.cpp-gptq": ("gptq", "llama.cpp", {}),
    **{loader: ("fp16", loader, {}) for loader in ("fp16", "bf16", "fp32", "8bit", "4bit")},
    "gptq": ("gptq", "gptq", {}),
    "awq": ("awq", "awq", {}),
    "rwkv": ("rwkv.pth", "rwkv", {}),
    "disk": ("fp16", "fp16", {"cpu_memory": "700MiB", "disk": "on"}),
    "flexgen": ("fp16", "flexgen", {"cpu_memory": "700MiB"}),
    "flexgen-cold": ("fp16", "flexgen", {"cpu_memory": "700MiB"}),
    "flexgen-compressed": ("fp16", "flexgen", {"cpu_memory": "700MiB", "compress_weight": "on"}),
    "deepspeed": ("fp16", "deepspeed", {}),
    "deepspeed-nvme": ("fp16", "deepspeed", {"offload": "nvme"}),
}


def main(home: Path, chosen: list[str]) -> int:
    print_machine()
    errors = []
    with Server(home, "--no-starter", "--cpu", f"--model-dir={TINY}") as server:

        @cache
        def make(model: str) -> None:
            if model == "rwkv.pth":
                make_rwkv(server.models / model, 16, 2048)
                make_rwkv(server.models / IDLE[model], 2, 32)
            else:
                make_model(server.models / model, model)

        for name in chosen or CASES:
            model, loader, options = CASES[name]
            make(model)
            unset = {option.name: None for option in ALL_OPTIONS if option in find_loader(loader).options}
            args = unset | options | {"loader": loader, "context_length": CONTEXT}
            server.load(IDLE[model], **args)
            write(server, 2, 2)
            idle = workers_peak(server)
            server.unload()
            # Asked for before any repack, so that it comes from the headers alone.
            plan = server.http.post("/v1/internal/model/plan", json={"model_name": model, "args": args}).json()["plan"]
            estimate = next(share["total"] for share in plan if share["place"] == "cpu")
            if name.endswith("-cold"):
                drop_from_page_cache(server.models / model / "model.safetensors")
            server.load(model, **args)
            loaded = workers_peak(server) - idle
            write(server, CONTEXT - 2, 2)
            peak = workers_peak(server) - idle
            server.unload()
            errors.append(estimate / peak - 1)
            print(
                f"{name:>18}: estimate {estimate / MIB:5.0f} MiB, peak {peak / MIB:5.0f} MiB ({errors[-1]:+.1%}); "
                f"after the load {loaded / MIB:.0f} MiB; idle worker {idle / MIB:.0f} MiB",
                flush=True,
            )
    worst = max(errors, key=abs)
    # flexgen comes out high when its file is cached: the plan keeps room to fetch a layer that is there already.
    return verdict(f"The worst estimate is off by {worst:+.1%}", abs(worst) <= TARGET)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        raise SystemExit(main(Path(scratch), sys.argv[1:]))
