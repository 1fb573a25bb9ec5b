"""The `auto` loader: the fastest route that fits and keeps the weights, with the reason for it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from loadstone.errors import LoadError
from loadstone.models.loaders.base import Job, Loader, UnsuitableError
from loadstone.models.loaders.flexgen import plan_flexgen
from loadstone.models.loaders.llama_cpp import BITS, LLAMA_CPP, plan_ggml
from loadstone.models.loaders.memory_budget import NoRoomError, budget_of
from loadstone.models.loaders.options import RWKV_STRATEGY
from loadstone.models.loaders.pytorch import plan_torch
from loadstone.models.loaders.quantized import plan_bitsandbytes, plan_kernels
from loadstone.models.loaders.remote import plan_remote
from loadstone.models.loaders.rwkv import plan_rwkv
from loadstone.models.loaders.weight_formats import TorchWay, float_weights
from loadstone.models.memory.footprint import TORCH_PROGRAM
from loadstone.models.model import Route

_OWNERS = {
    "rwkv_strategy": ("rwkv",),
    **dict.fromkeys(("embeddings", "flash_attention", "cache_type"), ("ggml",)),
    **dict.fromkeys(("gpu_layers", "gpu_memory", "cpu_memory", "disk", "precision"), ("ggml", "torch")),
}


def plan_auto(job: Job) -> Route:
    if job.entry.kind == "remote":
        return plan_remote(job)
    route = _fastest(job)
    idle = [name for name, runtimes in _OWNERS.items() if name in job.options and route.runtime not in runtimes]
    return replace(route, notes=(*route.notes, *(f"{name} has no effect on this route." for name in idle)))


def _fastest(job: Job) -> Route:
    if job.entry.kind == "gguf":
        return _because(plan_ggml(job), "GGUF is llama.cpp's own format.")
    if job.entry.kind == "rwkv":
        return _because(plan_rwkv(job), "Only the rwkv package reads this format.")
    # First in memory alone. Room to work counts too, or a plan that fits would swap at the first long chat.
    in_memory = replace(job, strict=True, options={**job.options, "disk": "off"})
    first, *lower = _precisions(job)
    try:
        return replace(_in_memory(in_memory, first), options=job.options)
    except NoRoomError as error:
        shortage = error.shortage
    for bits in lower:
        try:
            route = _in_memory(in_memory, bits)
        except UnsuitableError:
            continue
        note = (
            f"Its weights are rounded to {bits} bits, because that makes it fit. {shortage} Set precision to keep to "
            "stream them from disk as they are, which is much slower."
        )
        return replace(route, options=job.options, notes=(note, *route.notes))
    return _because(_from_disk(job, first), f"Part of it is read from disk for each step, which is slow. {shortage}")


def _precisions(job: Job) -> list[int]:
    """To try, in order. 0 keeps the weights."""
    asked = str(job.options.get("precision", "auto"))
    if asked in BITS and job.entry.kind != "float":
        raise LoadError(
            f"{job.entry.name} is stored as {job.entry.precision}, and is not rounded again. Unset precision."
        )
    may_lower = asked == "auto" and job.entry.kind == "float" and job.options.get("disk") != "on"
    return [0, 8, 4] if may_lower else [BITS.get(asked, 0)]


def _in_memory(job: Job, bits: int) -> Route:
    on_torch = partial(_plan_torch, job, bits)
    if _only_torch_fills_the_gpu(job, bits):
        return _not_ggml(on_torch(), "This llama.cpp was built without GPU support, and PyTorch can use the GPU.")
    try:
        return _because(plan_ggml(job, bits), "llama.cpp is the fastest route for these weights.")
    except UnsuitableError as why:
        if "torch" in job.unavailable:
            raise why if isinstance(why, NoRoomError) else LoadError(f"{why} {job.unavailable['torch']}") from None
        try:
            return _not_ggml(on_torch(), why.shortage if isinstance(why, NoRoomError) else str(why))
        except UnsuitableError:
            if isinstance(why, NoRoomError):
                raise why from None
            raise


def _only_torch_fills_the_gpu(job: Job, bits: int) -> bool:
    """With part of the model in RAM, PyTorch is no faster than llama.cpp on the CPU alone."""
    if job.device == "cpu" or not job.hardware.gpus or job.ggml_reaches_gpu or "ggml" in job.unavailable:
        return False
    try:
        plan = _plan_torch_on(replace(job, preview=True), bits).memory
    except UnsuitableError:
        return False
    return job.device == "gpu" or bool(job.gpu_layers) or not plan.at("cpu").weights


def _from_disk(job: Job, bits: int) -> Route:
    if job.entry.kind == "float" and not bits and "torch" not in job.unavailable:
        return _on_gpu_or_else_cpu(replace(job, strict=True), plan_flexgen)
    try:
        return plan_ggml(job, bits)
    except NoRoomError:
        raise
    except UnsuitableError:
        return _plan_torch(job, bits)


def _plan_torch(job: Job, bits: int) -> Route:
    return _on_gpu_or_else_cpu(job, partial(_plan_torch_on, bits=bits))


def _on_gpu_or_else_cpu(job: Job, plan: Callable[[Job], Route]) -> Route:
    try:
        return plan(job)
    except NoRoomError as error:
        if job.device != "auto" or not job.hardware.gpus or job.gpu_layers:
            raise
        route = plan(replace(job, options={**job.options, "device": "cpu"}))
        note = f"It runs on the CPU, because it does not fit in the GPU's memory. {error.shortage}"
        return replace(route, options=job.options, notes=(note, *route.notes))


def _plan_torch_on(job: Job, bits: int) -> Route:
    if bits := bits or job.checkpoint.bitsandbytes:
        return plan_bitsandbytes(job, bits)
    notes = []
    if job.checkpoint.packed:
        try:
            return plan_kernels(job)
        except NoRoomError:
            raise
        except UnsuitableError as why:
            notes.append(f"It is unpacked, which takes more memory. {why}")
    route = plan_torch(job, _float_way(job))
    return replace(route, notes=(*notes, *route.notes))


def _float_way(job: Job) -> TorchWay:
    stored = "float16" if job.checkpoint.method else job.entry.precision or "float32"
    # Without bfloat16 instructions a CPU computes faster in float32, which loses nothing.
    narrow_is_fast = stored == "bfloat16" and job.hardware.fast_bf16
    room = budget_of(job, TORCH_PROGRAM, use_gpus=False)[0].rooms["cpu"]
    has_room = 2 * float_weights(job.checkpoint, "float32").total <= room
    return TorchWay(stored, "float32" if has_room and not narrow_is_fast else stored)


def _not_ggml(route: Route, why: str) -> Route:
    return _because(route, f"PyTorch is used, not llama.cpp. {why}")


def _because(route: Route, reason: str) -> Route:
    return replace(route, reason=reason)


AUTO = Loader(
    "auto", "The fastest route that fits, and keeps the weights if it can.", (*LLAMA_CPP.options, RWKV_STRATEGY),
    plan_auto, lambda _: True,
)  # fmt: skip
