"""The `auto` loader: the fastest plan that fits and keeps the weights, with the reason for it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from loadstone.errors import LoadError
from loadstone.models.loaders.base import LoadContext, Loader, UnsuitableError
from loadstone.models.loaders.flexgen import plan_flexgen
from loadstone.models.loaders.llama_cpp import BITS, LLAMA_CPP, plan_ggml
from loadstone.models.loaders.memory_budget import NoRoomError, budget_of
from loadstone.models.loaders.options import loader_options
from loadstone.models.loaders.pytorch import plan_torch
from loadstone.models.loaders.quantized import plan_bitsandbytes, plan_kernels
from loadstone.models.loaders.remote import plan_remote
from loadstone.models.loaders.rwkv import plan_rwkv
from loadstone.models.loaders.weight_formats import WeightFormat, float_weights
from loadstone.models.memory.footprint import TORCH_PROGRAM
from loadstone.models.plan import LoadPlan

_OWNERS = {
    "rwkv_strategy": ("rwkv",),
    **dict.fromkeys(("embeddings", "flash_attention", "cache_type", "cpu_moe", "n_cpu_moe"), ("ggml",)),
    **dict.fromkeys(("gpu_layers", "gpu_memory", "cpu_memory", "disk", "precision"), ("ggml", "torch")),
}


def plan_auto(context: LoadContext) -> LoadPlan:
    if context.entry.kind == "remote":
        return plan_remote(context)
    load_plan = _fastest(context)
    idle = [name for name, runtimes in _OWNERS.items() if name in context.options and load_plan.runtime not in runtimes]
    return replace(load_plan, notes=(*load_plan.notes, *(f"{name} has no effect on this route." for name in idle)))


def _fastest(context: LoadContext) -> LoadPlan:
    if context.entry.kind == "gguf":
        return _because(plan_ggml(context), "GGUF is llama.cpp's own format.")
    if context.entry.kind == "rwkv":
        return _because(plan_rwkv(context), "Only the rwkv package reads this format.")
    # First in memory alone. Room to work counts too, or a plan that fits would swap at the first long chat.
    in_memory = replace(context, strict=True, options={**context.options, "disk": "off"})
    first, *lower = _precisions(context)
    try:
        return replace(_in_memory(in_memory, first), options=context.options)
    except NoRoomError as error:
        shortage = error.shortage
    for bits in lower:
        try:
            load_plan = _in_memory(in_memory, bits)
        except UnsuitableError:
            continue
        note = (
            f"Its weights are rounded to {bits} bits, because that makes it fit. {shortage} Set precision to keep to "
            "stream them from disk as they are, which is much slower."
        )
        return replace(load_plan, options=context.options, notes=(note, *load_plan.notes))
    return _because(
        _from_disk(context, first), f"Part of it is read from disk for each step, which is slow. {shortage}"
    )


def _precisions(context: LoadContext) -> list[int]:
    """To try, in order. 0 keeps the weights."""
    asked = str(context.options.get("precision", "auto"))
    if asked in BITS and context.entry.kind != "float":
        raise LoadError(
            f"{context.entry.name} is stored as {context.entry.precision}, and is not rounded again. Unset precision."
        )
    may_lower = asked == "auto" and context.entry.kind == "float" and context.options.get("disk") != "on"
    return [0, 8, 4] if may_lower else [BITS.get(asked, 0)]


def _in_memory(context: LoadContext, bits: int) -> LoadPlan:
    on_torch = partial(_plan_torch, context, bits)
    if _only_torch_fills_the_gpu(context, bits):
        return _not_ggml(on_torch(), "This llama.cpp was built without GPU support, and PyTorch can use the GPU.")
    try:
        return _because(plan_ggml(context, bits), "llama.cpp is the fastest route for these weights.")
    except UnsuitableError as why:
        if isinstance(why, NoRoomError) and "torch" in context.pending:  # it would hardly need less
            raise
        if "torch" in context.unavailable:
            raise why if isinstance(why, NoRoomError) else LoadError(f"{why} {context.unavailable['torch']}") from None
        try:
            return _not_ggml(on_torch(), why.shortage if isinstance(why, NoRoomError) else str(why))
        except UnsuitableError:
            if isinstance(why, NoRoomError):
                raise why from None
            raise


def _only_torch_fills_the_gpu(context: LoadContext, bits: int) -> bool:
    """With part of the model in RAM, PyTorch is no faster than llama.cpp on the CPU alone."""
    if (
        context.device == "cpu"
        or not context.hardware.gpus
        or context.ggml_reaches_gpu
        or "ggml" in (*context.unavailable, *context.pending)
        or "torch" in context.pending
    ):
        return False
    try:
        plan = _plan_torch_on(context, bits).memory
    except UnsuitableError:
        return False
    return context.device == "gpu" or bool(context.gpu_layers) or not plan.at("cpu").weights


def _from_disk(context: LoadContext, bits: int) -> LoadPlan:
    if context.entry.kind == "float" and not bits and "torch" not in context.unavailable:
        return _on_gpu_or_else_cpu(replace(context, strict=True), plan_flexgen)
    try:
        return plan_ggml(context, bits)
    except NoRoomError:
        raise
    except UnsuitableError:
        return _plan_torch(context, bits)


def _plan_torch(context: LoadContext, bits: int) -> LoadPlan:
    return _on_gpu_or_else_cpu(context, partial(_plan_torch_on, bits=bits))


def _on_gpu_or_else_cpu(context: LoadContext, plan: Callable[[LoadContext], LoadPlan]) -> LoadPlan:
    try:
        return plan(context)
    except NoRoomError as error:
        if context.device != "auto" or not context.hardware.gpus or context.gpu_layers:
            raise
        load_plan = plan(replace(context, options={**context.options, "device": "cpu"}))
        note = f"It runs on the CPU, because it does not fit in the GPU's memory. {error.shortage}"
        return replace(load_plan, options=context.options, notes=(note, *load_plan.notes))


def _plan_torch_on(context: LoadContext, bits: int) -> LoadPlan:
    if bits := bits or context.checkpoint.bitsandbytes:
        return plan_bitsandbytes(context, bits)
    notes = []
    if context.checkpoint.packed:
        try:
            return plan_kernels(context)
        except NoRoomError:
            raise
        except UnsuitableError as why:
            notes.append(f"It is unpacked, which takes more memory. {why}")
    load_plan = plan_torch(context, _float_way(context))
    return replace(load_plan, notes=(*notes, *load_plan.notes))


def _float_way(context: LoadContext) -> WeightFormat:
    stored = "float16" if context.checkpoint.method else context.entry.precision or "float32"
    stored = "bfloat16" if context.checkpoint.scaled else stored  # the rest of such a checkpoint is
    # Without bfloat16 instructions a CPU computes faster in float32, which loses nothing.
    narrow_is_fast = stored == "bfloat16" and context.hardware.fast_bf16
    room = budget_of(context, TORCH_PROGRAM, use_gpus=False)[0].rooms["cpu"]
    has_room = 2 * float_weights(context.checkpoint, "float32").total <= room
    return WeightFormat(stored, "float32" if has_room and not narrow_is_fast else stored)


def _not_ggml(load_plan: LoadPlan, why: str) -> LoadPlan:
    return _because(load_plan, f"PyTorch is used, not llama.cpp. {why}")


def _because(load_plan: LoadPlan, reason: str) -> LoadPlan:
    return replace(load_plan, reason=reason)


AUTO = Loader(
    "auto",
    "Chooses the fastest way that fits, with no loss of quality if it can.",
    (*LLAMA_CPP.options, *loader_options("rwkv_strategy")),
    plan_auto,
    lambda _: True,
)
