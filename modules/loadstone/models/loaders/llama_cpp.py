"""The `llama.cpp` loader: GGUF files as they are, and transformers folders once repacked."""

from dataclasses import replace
from functools import partial

from loadstone.errors import LoadError
from loadstone.models.loaders.base import PACKED, LoadContext, Loader, opening
from loadstone.models.loaders.gguf_source import GgufSource, gguf_source
from loadstone.models.loaders.memory_budget import budget_of, check_room
from loadstone.models.loaders.options import HINTS, PLACEMENT, loader_options
from loadstone.models.memory.budget import Budget
from loadstone.models.memory.context import fit_context
from loadstone.models.memory.footprint import GGML_PROGRAM, ggml_footprint, weights_of
from loadstone.models.memory.layers import place_ggml
from loadstone.models.plan import LoadPlan
from loadstone.runtimes.configs import LlamaCppConfig
from loadstone.runtimes.placement import MemoryPlan, Share
from loadstone.tasks import Report
from loadstone.units import format_bytes

BITS = {"8bit": 8, "4bit": 4}
# OpenMP's idle threads spin for about a millisecond: longer than the gap between two steps, and no more.
_BRIEF_SPINNING = {"GOMP_SPINCOUNT": "50000", "KMP_BLOCKTIME": "1"}


def reaches_a_gpu(_: Report) -> bool:
    """Whether this build of llama.cpp finds one. It may be one that we cannot see, through Vulkan."""
    import llama_cpp

    return bool(llama_cpp.llama_supports_gpu_offload())


def plan_ggml(context: LoadContext, bits: int = 0) -> LoadPlan:
    context.require("ggml")
    bits = bits or BITS.get(str(context.options.get("precision")), 0)
    if bits and context.entry.kind != "float":
        raise LoadError(
            f"{context.entry.name} is stored as {context.entry.precision}, and is not rounded again. Unset precision."
        )
    on_gpu, notes = _uses_gpu(context)
    budget, budget_notes = budget_of(context, GGML_PROGRAM, use_gpus=on_gpu)
    source = gguf_source(context, bits)
    plan, split, fit_notes = _fit(context, source, budget)
    layers, cards = sum(split), [share.name for share in plan.shares if isinstance(share.place, int) and share.total]
    count, device = len(weights_of(source.sizes).blocks), " and ".join(cards) or "CPU"
    if on_gpu and not context.hardware.gpus:
        layers, device = -1 if context.gpu_layers is None else context.gpu_layers, "GPU"
    elif layers > count:
        layers = -1
    elif budget.gpus:
        device += " and CPU" if cards else ""
        notes.append(f"{max(0, layers - 1)} of its {count} layers are in the GPU's memory. The CPU runs the rest.")
    if (cache_type := _attention(context)[1]) != "f16":
        notes.append(f"Its cache is rounded to {cache_type}.")
    ram, from_disk = plan.at("cpu"), bool(plan.at("disk").total)
    # A reply on a CPU goes at the speed of memory, which huge pages raise. A mapped file cannot have them.
    huge_pages = context.hardware.huge_pages and layers == 0 and not from_disk
    # Mapped, the file's pages would stay beside the copy that llama.cpp rearranges for this processor.
    copied = (huge_pages and ram.room >= ram.total + ram.weights) or "cpu" in budget.capped
    flash_attention, cache_type = _attention(context)
    runtime_config = LlamaCppConfig(
        path=source.path,
        tokenizer=context.tokenizer,
        context_length=plan.context_length,
        threads=context.threads,
        gpu_layers=layers,
        device=f"{device} and disk" if from_disk else device,
        copy_weights=copied,
        gpu_split=split if len(context.hardware.gpus) > 1 and layers else (),
        from_disk=from_disk,
        flash_attention=flash_attention,
        cache_type=cache_type,
        may_use_fewer_threads="threads" not in context.options,
    )
    load_plan = context.make_plan(
        "ggml", f"llama.cpp, {source.summary}", runtime_config, [*notes, *budget_notes, *source.notes, *fit_notes], plan
    )
    pages = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"} if huge_pages and copied else {}
    conversions = (source.conversion,) if source.conversion else ()
    return replace(load_plan, environment=_BRIEF_SPINNING | pages, conversions=conversions)


def _attention(context: LoadContext) -> tuple[str, str]:
    return str(context.options.get("flash_attention", "auto")), str(context.options.get("cache_type", "f16"))


def _uses_gpu(context: LoadContext) -> tuple[bool, list[str]]:
    gpus, asked = context.hardware.gpus, context.gpu_layers
    insists = context.device == "gpu" or bool(asked)
    if context.device == "cpu" and asked and not context.settings.force_cpu:
        raise LoadError("gpu_layers asks for the GPU, and device for the CPU. Unset one of them.")
    wants_gpu = context.device != "cpu" and asked != 0 and bool(gpus or insists)
    if not wants_gpu or context.ggml_reaches_gpu:
        return wants_gpu, []
    why = "this llama.cpp was built without GPU support (the Models tab says why)" if gpus else "there is no GPU"
    if insists and (gpus or asked != -1):  # -1 means all that can go there
        raise LoadError(f"It cannot run on a GPU: {why}. Unset gpu_layers and device to use the CPU.")
    return False, [f"It runs on the CPU: {why}."]


def _fit(context: LoadContext, source: GgufSource, budget: Budget) -> tuple[MemoryPlan, tuple[int, ...], list[str]]:
    footprint = ggml_footprint(context.entry, weights_of(source.sizes), *_attention(context))
    place = partial(place_ggml, footprint, budget, context.gpu_layers)
    plan, split, notes = fit_context(context.entry, context.options.get("context_length"), place)
    ram = plan.at("cpu")
    # The system drops a mapped file's pages when it needs the room, and reads them again. It heeds no cap.
    if 0 < (excess := ram.total - ram.room) <= ram.weights and not context.strict and "cpu" not in budget.capped:
        shares = [replace(ram, weights=ram.weights - excess) if share is ram else share for share in plan.shares]
        disk = Share("disk", "Disk", budget.rooms["disk"], excess, holds="what RAM has no room for")
        plan = replace(plan, shares=(*shares, disk))
        notes.append(f"{format_bytes(excess)} of it does not fit in memory, and is read from disk for each step.")
    cure = "Lower context_length or gpu_layers, or choose a smaller model."
    if context.entry.kind == "float":
        cure = "Set precision to 8bit or 4bit, or use the flexgen loader."
    return plan, split, notes + check_room(context, plan, budget, cure)


LLAMA_CPP = Loader(
    "llama.cpp",
    "GGUF files, and float, GPTQ or AWQ folders after a repack. The fastest on a CPU.",
    (
        *loader_options("context_length", "threads", "device", "tokenizer", "base_model", "lora", "lora_scale"),
        *loader_options("embeddings", "precision"),
        *PLACEMENT,
        *loader_options("speculation", "draft_model", "flash_attention", "cache_type"),
        *HINTS,
    ),
    plan_ggml,
    opening("gguf", "float", *PACKED),
    ("ggml",),
)
