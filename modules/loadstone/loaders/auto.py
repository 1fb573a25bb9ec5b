"""The `auto` loader: the fastest route that keeps the weights, with the reason for it."""

from dataclasses import replace

from loadstone.engine.model import Route
from loadstone.errors import LoadError
from loadstone.loaders.base import Job, Loader, UnsuitableError
from loadstone.loaders.ggml import LLAMA_CPP, can_offload, plan_ggml
from loadstone.loaders.pytorch import gpu_memory, plan_torch, weight_bytes


def plan_auto(job: Job) -> Route:
    if job.entry.format == "gguf":
        return _because(plan_ggml(job), "GGUF is llama.cpp's own format.")
    try:
        job.require("ggml")
        offloads = None
        if _fits_gpu(job) and "torch" not in job.unavailable and not (offloads := can_offload(job)):
            raise UnsuitableError("This llama.cpp was built without GPU support, and PyTorch can use the GPU.")
        return _because(plan_ggml(job, offloads), "llama.cpp is the fastest route that keeps these weights.")
    except UnsuitableError as why:
        if "torch" in job.unavailable:
            raise LoadError(f"{why} {job.unavailable['torch']}") from None
        return _because(_plan_torch(job), f"PyTorch is used, not llama.cpp. {why}")


def _plan_torch(job: Job) -> Route:
    stored = job.entry.precision or "float32"
    # Without bfloat16 instructions a CPU reads prompts several times faster in float32, which loses nothing.
    narrow_is_fast = stored == "bfloat16" and job.hardware.fast_bf16
    has_room = 2 * weight_bytes(job, "float32") <= job.hardware.free_memory
    cpu_dtype = "float32" if has_room and not narrow_is_fast else stored
    notes = ["gpu_layers has no effect: it is an option of llama.cpp."] if "gpu_layers" in job.options else []
    device = job.device
    if device == "auto" and job.hardware.gpus and not _fits_gpu(job):
        device = "cpu"
        notes.append(f"It runs on the CPU, because it does not fit in the memory of the {job.hardware.gpus[0].name}.")
    route = plan_torch(job, stored, cpu_dtype, device)
    return replace(route, notes=(*notes, *route.notes))


def _fits_gpu(job: Job) -> bool:
    needed = weight_bytes(job, job.entry.precision or "float32")
    return job.device != "cpu" and bool(job.hardware.gpus) and needed <= gpu_memory(job)


def _because(route: Route, reason: str) -> Route:
    return replace(route, reason=reason)


AUTO = Loader("auto", "The fastest route that keeps the weights.", LLAMA_CPP.options, plan_auto, opens_gguf=True)
