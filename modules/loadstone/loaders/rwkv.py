"""The `rwkv` loader, for raw checkpoints."""

import re
from dataclasses import replace

from loadstone.engine.model import Route
from loadstone.engine.recipes import RwkvRecipe
from loadstone.errors import LoadError
from loadstone.formats.rwkv_header import rwkv_version
from loadstone.loaders.base import Job, Loader, opening
from loadstone.loaders.memory import DEFAULT_CONTEXT_CAP
from loadstone.loaders.options import CONTEXT_LENGTH, DEVICE, RWKV_STRATEGY, THREADS, TOKENIZER
from loadstone.loaders.pytorch import gpu_memory, weight_bytes

_PLAIN = r"(cuda(:\d+)?|cpu|mps) (fp16|fp32|bf16)"
_PART = rf"{_PLAIN}(i8)?( \*\d+\+?)?"


def plan_rwkv(job: Job) -> Route:
    job.require("torch", "rwkv")
    version, notes = rwkv_version(job.checkpoint.tensors), list[str]()
    strategy = " ".join(str(job.options.get("rwkv_strategy", "")).lower().replace("->", " -> ").split())
    strategy = strategy or _default_strategy(job, notes)
    if not re.fullmatch(_PLAIN if version == 7 else rf"{_PART}( -> {_PART})*", strategy):
        examples = "'cpu fp32' or 'cuda fp16'" + ("" if version == 7 else " or 'cuda fp16i8 *10 -> cpu fp32'")
        raise LoadError(f"RWKV {version} cannot take the rwkv_strategy '{strategy}'. Write it like {examples}.")
    places = dict.fromkeys("CPU" if place == "cpu" else "GPU" for place in re.findall("cpu|cuda|mps", strategy))
    if job.device != "auto" and (job.device == "gpu") != ("GPU" in places):
        raise LoadError(
            f"The strategy is '{strategy}', but the device must be the {job.device.upper()}. Change either."
        )
    context = int(job.options.get("context_length", DEFAULT_CONTEXT_CAP))  # its state does not grow
    recipe = RwkvRecipe(
        job.entry.files[0], version, strategy, job.tokenizer, context, job.threads, " and ".join(places)
    )
    environment = {
        "RWKV_V7_ON": str(int(version == 7)),
        "RWKV_CUDA_ON": str(int(job.settings.rwkv_cuda_kernel and "cuda" in strategy)),
        "TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1",  # the package calls torch.load itself
    }
    return replace(job.route("rwkv", f"RWKV {version}, {strategy}", recipe, notes), environment=environment)


def _default_strategy(job: Job, notes: list[str]) -> str:
    if job.hardware.gpus and job.device != "cpu":
        gpu = job.hardware.gpus[0]
        if weight_bytes(job, "float16") <= gpu_memory(job):
            return "mps fp16" if gpu.kind == "metal" else "cuda fp16"
        notes.append(f"It runs on the CPU, because it does not fit the {gpu.name}. rwkv_strategy can split it.")
    return "cpu fp32" if 1.5 * weight_bytes(job, "float32") <= job.hardware.free_memory else "cpu bf16"


RWKV = Loader(
    "rwkv",
    "RWKV's own .pth files, of versions 4 to 7.",
    (CONTEXT_LENGTH, THREADS, DEVICE, TOKENIZER, RWKV_STRATEGY),
    plan_rwkv,
    opening("rwkv"),
    ("torch", "rwkv"),
)
