"""The `fp16`, `bf16` and `fp32` loaders."""

from functools import partial

from loadstone.engine.model import Route
from loadstone.engine.recipes import TorchRecipe
from loadstone.errors import LoadError
from loadstone.loaders.base import Job, Loader, UnsuitableError
from loadstone.loaders.memory import WORKING_MEMORY, fit_context, usable_gpu_memory
from loadstone.loaders.options import CONTEXT_LENGTH, DEVICE, THREADS, TOKENIZER
from loadstone.units import format_bytes

VALUE_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}


def weight_bytes(job: Job, dtype: str) -> int:
    return (job.entry.parameters or 0) * VALUE_BYTES[dtype]


def gpu_memory(job: Job) -> int:
    """torch uses one card: the one with the most room."""
    return max((usable_gpu_memory([gpu]) for gpu in job.hardware.gpus), default=0)


def plan_torch(job: Job, dtype: str, cpu_dtype: str | None = None, device: str | None = None) -> Route:
    job.require("torch")
    entry, device, cpu_dtype = job.entry, device or job.device, cpu_dtype or dtype
    assert job.tokenizer is not None
    gpu = job.hardware.gpus[0] if job.hardware.gpus and device != "cpu" else None
    used = dtype if gpu else cpu_dtype
    needed, free = weight_bytes(job, used), gpu_memory(job) if gpu else job.hardware.free_memory - WORKING_MEMORY
    if gpu and needed > free:
        raise UnsuitableError(
            f"{entry.name} needs {format_bytes(needed)} in {used}, and the {gpu.name} has {format_bytes(free)} to "
            "spare. Use the llama.cpp loader, which can split it, or set device to cpu."
        )
    if not gpu and needed > job.hardware.total_memory:
        raise LoadError(
            f"{entry.name} needs {format_bytes(needed)} in {used}, and this machine has "
            f"{format_bytes(job.hardware.total_memory)}. Use a smaller model, or a quantized GGUF of this one."
        )
    context, notes = fit_context(entry, job.options.get("context_length"), VALUE_BYTES[used], free - needed)
    if used != "float32" and entry.precision not in (used, None):
        notes.append(f"The weights are stored as {entry.precision}, and are rounded to {used}.")
    recipe = TorchRecipe(
        folder=entry.path,
        files=entry.files,
        tokenizer=job.tokenizer,
        context_length=context,
        threads=job.threads,
        dtype=dtype,
        cpu_dtype=cpu_dtype,
        device=device,
        expected_gpu=gpu.name if gpu else None,
        trust_remote_code=job.settings.trust_remote_code,
    )
    return job.route("torch", f"PyTorch, {used}", recipe, notes)


def _loader(name: str, dtype: str, description: str) -> Loader:
    options = (CONTEXT_LENGTH, THREADS, DEVICE, TOKENIZER)
    return Loader(name, description, options, partial(plan_torch, dtype=dtype), runtime="torch")


FP16 = _loader("fp16", "float16", "PyTorch in float16. The usual choice on a GPU.")
BF16 = _loader("bf16", "bfloat16", "PyTorch in bfloat16. As small as fp16, and it cannot overflow.")
FP32 = _loader("fp32", "float32", "PyTorch in float32. The most exact, at twice the memory.")
