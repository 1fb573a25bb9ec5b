"""The `auto` loader: the fastest route that keeps the weights, with the reason for it."""

from dataclasses import replace

from loadstone.engine.model import Route
from loadstone.errors import LoadError
from loadstone.loaders.base import Job, Loader, UnsuitableError
from loadstone.loaders.ggml import LLAMA_CPP, can_offload, plan_ggml
from loadstone.loaders.options import RWKV_STRATEGY
from loadstone.loaders.pytorch import TorchWay, gpu_memory, plan_torch, weight_bytes
from loadstone.loaders.quantized import plan_bitsandbytes, plan_kernels
from loadstone.loaders.rwkv import plan_rwkv

_OWNERS = {"gpu_layers": "ggml", "embeddings": "ggml", "rwkv_strategy": "rwkv"}  # options that one runtime alone has


def plan_auto(job: Job) -> Route:
    route = _fastest(job)
    idle = [name for name, runtime in _OWNERS.items() if name in job.options and runtime != route.runtime]
    return replace(route, notes=(*route.notes, *(f"{name} has no effect on this route." for name in idle)))


def _fastest(job: Job) -> Route:
    if job.entry.kind == "gguf":
        return _because(plan_ggml(job), "GGUF is llama.cpp's own format.")
    if job.entry.kind == "rwkv":
        return _because(plan_rwkv(job), "Only the rwkv package reads this format.")
    try:
        job.require("ggml")
        offloads = None
        if _fits_gpu(job) and "torch" not in job.unavailable and not (offloads := can_offload(job)):
            raise UnsuitableError("This llama.cpp was built without GPU support, and PyTorch can use the GPU.")
        return _because(plan_ggml(job, offloads), "llama.cpp is the fastest route for these weights.")
    except UnsuitableError as why:
        if "torch" in job.unavailable:
            raise LoadError(f"{why} {job.unavailable['torch']}") from None
        return _because(_plan_torch(job), f"PyTorch is used, not llama.cpp. {why}")


def _plan_torch(job: Job) -> Route:
    device, notes, route = job.device, [], None
    if device == "auto" and job.hardware.gpus and not _fits_gpu(job):
        device = "cpu"
        notes.append(f"It runs on the CPU, because it does not fit in the memory of the {job.hardware.gpus[0].name}.")
    if job.checkpoint.bitsandbytes:
        route = plan_bitsandbytes(job, job.checkpoint.bitsandbytes, device)
    elif job.checkpoint.packed:
        try:
            route = plan_kernels(job, device)
        except UnsuitableError as why:
            notes.append(f"It is unpacked, which takes more memory. {why}")
    route = route or plan_torch(job, _float_way(job), device)
    return replace(route, notes=(*notes, *route.notes))


def _float_way(job: Job) -> TorchWay:
    stored = "float16" if job.checkpoint.method else job.entry.precision or "float32"
    # Without bfloat16 instructions a CPU reads prompts several times faster in float32, which loses nothing.
    narrow_is_fast = stored == "bfloat16" and job.hardware.fast_bf16
    has_room = 2 * weight_bytes(job, "float32") <= job.hardware.free_memory
    return TorchWay(stored, "float32" if has_room and not narrow_is_fast else stored)


def _fits_gpu(job: Job) -> bool:
    needed = job.entry.size if job.checkpoint.method else weight_bytes(job, job.entry.precision or "float32")
    return job.device != "cpu" and bool(job.hardware.gpus) and needed <= gpu_memory(job)


def _because(route: Route, reason: str) -> Route:
    return replace(route, reason=reason)


AUTO = Loader(
    "auto", "The fastest route that keeps the weights.", (*LLAMA_CPP.options, RWKV_STRATEGY), plan_auto, lambda _: True
)
