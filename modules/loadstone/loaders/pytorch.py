"""Plans for the torch runtime, and the `fp16`, `bf16` and `fp32` loaders."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from loadstone.catalog.weight_files import one_for_each_tensor
from loadstone.engine.model import Route
from loadstone.engine.recipes import TorchRecipe
from loadstone.errors import LoadError
from loadstone.loaders.base import PACKED, Job, Loader, UnsuitableError, opening
from loadstone.loaders.memory import WORKING_MEMORY, fit_context, usable_gpu_memory
from loadstone.loaders.options import BASE_MODEL, CONTEXT_LENGTH, DEVICE, HINTS, LORA, LORA_SCALE, THREADS, TOKENIZER
from loadstone.units import format_bytes

VALUE_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}
TORCH_OPTIONS = (CONTEXT_LENGTH, THREADS, DEVICE, TOKENIZER, BASE_MODEL, LORA, LORA_SCALE)


@dataclass(frozen=True)
class TorchWay:
    """The float types to compute in. Weights that stay quantized also have a label, and a size of their own."""

    gpu_dtype: str
    cpu_dtype: str
    label: str = ""
    size: int = 0


def weight_bytes(job: Job, dtype: str) -> int:
    return (job.entry.parameters or 0) * VALUE_BYTES[dtype]


def gpu_memory(job: Job) -> int:
    """torch uses one card: the one with the most room."""
    return max((usable_gpu_memory([gpu]) for gpu in job.hardware.gpus), default=0)


def plan_torch(job: Job, way: TorchWay, device: str | None = None, **quantization: Any) -> Route:
    job.require("torch")
    entry, device = job.entry, device or job.device
    assert job.tokenizer is not None
    gpu = job.hardware.gpus[0] if job.hardware.gpus and device != "cpu" else None
    used = way.gpu_dtype if gpu else way.cpu_dtype
    needed = way.size or weight_bytes(job, used)
    free = gpu_memory(job) if gpu else job.hardware.free_memory - WORKING_MEMORY
    needs = f"{entry.name} needs {format_bytes(needed)}" + ("" if way.size else f" in {used}")
    if gpu and needed > free:
        raise UnsuitableError(
            f"{needs}, and the {gpu.name} has {format_bytes(free)} to spare. "
            "Use the llama.cpp loader, which can split it, or set device to cpu."
        )
    if not gpu and needed > job.hardware.total_memory:
        raise LoadError(
            f"{needs}, and this machine has {format_bytes(job.hardware.total_memory)}. "
            "Use a smaller model, or a quantized GGUF of this one."
        )
    context, notes = fit_context(entry, job.options.get("context_length"), VALUE_BYTES[used], free - needed)
    summary = f"PyTorch, {used}"
    if way.label:
        summary = f"PyTorch, {way.label}, computing in {used}"
    elif job.checkpoint.packed:
        summary = f"PyTorch, {entry.precision} unpacked to {used}"
    elif used != "float32" and entry.precision not in (used, None):
        notes.append(f"The weights are stored as {entry.precision}, and are rounded to {used}.")
    recipe = TorchRecipe(
        folder=entry.base or entry.path,
        entry_file=entry.path / entry.chosen[0],
        checkpoint=job.checkpoint,
        strict=bool(entry.base or one_for_each_tensor(entry.chosen)),
        tokenizer=job.tokenizer,
        context_length=context,
        threads=job.threads,
        dtype=way.gpu_dtype,
        cpu_dtype=way.cpu_dtype,
        device=device,
        expected_gpu=gpu.name if gpu else None,
        trust_remote_code=job.settings.trust_remote_code,
        **quantization,
    )
    return job.route("torch", summary, recipe, notes)


def _loader(name: str, dtype: str, description: str) -> Loader:
    plan = partial(plan_torch, way=TorchWay(dtype, dtype))
    return Loader(name, description, (*TORCH_OPTIONS, *HINTS), plan, opening("float", *PACKED), ("torch",))


FP16 = _loader("fp16", "float16", "PyTorch in float16. The usual choice on a GPU.")
BF16 = _loader("bf16", "bfloat16", "PyTorch in bfloat16. As small as fp16, and it cannot overflow.")
FP32 = _loader("fp32", "float32", "PyTorch in float32. The most exact, at twice the memory.")
