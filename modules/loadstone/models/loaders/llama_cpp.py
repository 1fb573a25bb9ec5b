"""The `llama.cpp` loader: GGUF files as they are, and transformers folders once repacked."""

from dataclasses import replace
from functools import partial

from loadstone.engine.worker import Tuning
from loadstone.errors import LoadError
from loadstone.formats.blocks import find_blocks
from loadstone.formats.gguf_header import read_gguf_header
from loadstone.models.catalog.gguf_cache import gguf_cache
from loadstone.models.catalog.layer_cache import LayerCache
from loadstone.models.loaders.base import PACKED, SCALED, LoadContext, Loader, opening
from loadstone.models.loaders.ggml_speed import with_speed
from loadstone.models.loaders.gguf_source import GgufSource, gguf_source
from loadstone.models.loaders.memory_budget import budget_of, check_room
from loadstone.models.loaders.options import EXPERTS, HINTS, PLACEMENT, ROPE, VISION, loader_options
from loadstone.models.loaders.rope_scaling import rope_notes
from loadstone.models.loaders.vision import plan_mtmd
from loadstone.models.memory.budget import Budget
from loadstone.models.memory.cache import ggml_caches
from loadstone.models.memory.footprint import GGML_PROGRAM, Weights, weights_of
from loadstone.models.memory.ggml_fit import GgmlFit, Wishes, fit_ggml
from loadstone.models.plan import LoadPlan
from loadstone.runtimes.configs import LlamaCppConfig
from loadstone.runtimes.placement import Share
from loadstone.tasks import Report
from loadstone.units import format_bytes, format_number

BITS = {"8bit": 8, "4bit": 4}
_USUAL_SEQUENCES = 4  # fewer are worth a word
# OpenMP's idle threads spin for about a millisecond: longer than the gap between two steps, and no more.
_BRIEF_SPINNING = {"GOMP_SPINCOUNT": "50000", "KMP_BLOCKTIME": "1"}


def reaches_a_gpu(_: Report) -> bool:
    """Whether this build of llama.cpp finds one. It may be one that we cannot see, through Vulkan."""
    from loadstone.runtimes.llama_cpp.libraries import gpu_devices

    return bool(gpu_devices())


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
    sight = plan_mtmd(context, budget)
    budget = sight.budget
    weights, layer_caches = _contents(context, source)
    n_cpu_moe, expert_notes = _wished_experts(context, weights, on_gpu)
    fit = _fit(context, weights, layer_caches, budget, n_cpu_moe)
    refit = partial(_fit, budget=budget, n_cpu_moe=n_cpu_moe)
    quick = with_speed(context, source, weights, fit, refit, may_take_long_steps=not (on_gpu or "cpu" in budget.capped))
    fit, notes = quick.fit, [*notes, *quick.notes]
    plan, offload, count = fit.plan, fit.offload, len(weights.blocks)
    cards = [share.name for share in plan.shares if isinstance(share.place, int) and share.total]
    layers, device = offload.layers, " and ".join(cards) or "CPU"
    if on_gpu and not context.hardware.gpus:
        layers, device = -1 if context.gpu_layers is None else context.gpu_layers, "GPU"
        offload = replace(offload, n_cpu_moe=n_cpu_moe or 0)
    elif layers > count:
        layers = -1
    elif budget.gpus:
        notes.append(f"{max(0, layers - 1)} of its {count} layers are in the GPU's memory. The CPU runs the rest.")
    if cards and (layers != -1 or offload.n_cpu_moe):
        device += " and CPU"
    notes += [*expert_notes, *_describe(fit, weights), *rope_notes(context.entry, context.options), *sight.notes]
    ram, from_disk = plan.at("cpu"), bool(plan.at("disk").total)
    # A reply on a CPU goes at the speed of memory, which huge pages raise. A mapped file cannot have them.
    huge_pages = context.hardware.huge_pages and layers == 0 and not from_disk
    # A GPU fetches experts faster from pinned memory, which a mapped file cannot be either.
    faster_copied = huge_pages or bool(offload.n_cpu_moe)
    # Mapped, the file's pages would stay beside the copy that llama.cpp rearranges for this processor.
    copied = (faster_copied and ram.room >= ram.total + ram.weights) or "cpu" in budget.capped
    runtime_config = LlamaCppConfig(
        path=source.path,
        tokenizer=context.tokenizer,
        context_length=plan.context_length,
        threads=context.threads,
        gpu_layers=layers,
        device=f"{device} and disk" if from_disk else device,
        copy_weights=copied,
        gpu_split=offload.per_card if len(context.hardware.gpus) > 1 and layers else (),
        from_disk=from_disk,
        flash_attention=fit.cache.flash_attention,
        cache_type=fit.cache.cache_type,
        long_steps=quick.long_steps,
        head=quick.head,
        swa_full=fit.cache.swa_full,
        windowed_layers=tuple(bool(layer.window) for layer in layer_caches),
        sequences=fit.cache.sequences,
        n_cpu_moe=offload.n_cpu_moe,
        rope_scaling=context.entry.rope_scaling,
        vision=sight.vision,
    )
    load_plan = context.make_plan(
        "ggml", f"llama.cpp, {source.summary}", runtime_config, [*notes, *budget_notes, *source.notes, *fit.notes], plan
    )
    pages = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"} if huge_pages and copied else {}
    conversions = ((source.conversion,) if source.conversion else ()) + sight.conversions
    return replace(
        load_plan,
        environment=_BRIEF_SPINNING | pages,
        conversions=conversions,
        tuning=Tuning(attention=quick.attention),
    )


def _contents(context: LoadContext, source: GgufSource) -> tuple[Weights, tuple[LayerCache, ...]]:
    """The weights that llama.cpp loads, and each layer's cache."""
    layers = context.entry.cache
    if context.entry.kind != "gguf":
        is_converted = source.path.is_file()
        layers = gguf_cache(read_gguf_header(source.path).metadata) if is_converted else context.entry.converted_cache
    # Blocks that only draft tokens are skipped, but count as layers.
    skipped = tuple(f"blk.{number}." for number in range(len(layers), len(find_blocks(source.sizes))) if layers)
    return weights_of({name: 0 if name.startswith(skipped) else size for name, size in source.sizes.items()}), layers


def _wished_experts(context: LoadContext, weights: Weights, on_gpu: bool) -> tuple[int | None, list[str]]:
    """How many layers are to have their experts in RAM. None leaves it to the plan."""
    switch, count = context.options.get("cpu_moe", "auto"), context.options.get("n_cpu_moe")
    if count is None and switch != "on":
        return (0 if switch == "off" else None), []
    if not (any(weights.experts) and on_gpu):
        why = "no GPU is used" if any(weights.experts) else f"{context.entry.name} has no experts"
        return 0, [f"{'cpu_moe' if count is None else 'n_cpu_moe'} has no effect, as {why}."]
    if count is None:
        return len(weights.blocks), []
    return int(count), [] if switch == "auto" else ["cpu_moe has no effect, as n_cpu_moe is set."]


def _describe(fit: GgmlFit, weights: Weights) -> list[str]:
    notes = []
    if in_ram := sum(map(bool, map(sum, weights.experts[: fit.offload.n_cpu_moe]))):
        notes.append(
            f"The experts of {format_number(in_ram, 'layer')} are in RAM (n_cpu_moe is {fit.offload.n_cpu_moe}). "
            "A token needs only a few of them."
        )
    if fit.cache.cache_type != "f16":
        notes.append(f"Its cache is rounded to {fit.cache.cache_type}.")
    if fit.cache.sequences < _USUAL_SEQUENCES:
        notes.append(f"It writes up to {fit.cache.sequences} replies at once, as each takes a cache of its own.")
    return notes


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


def _fit(
    context: LoadContext,
    weights: Weights,
    layers: tuple[LayerCache, ...],
    budget: Budget,
    n_cpu_moe: int | None,
    state_copies: int = 1,
) -> GgmlFit:
    options = context.options
    caches = ggml_caches(layers, str(options.get("flash_attention", "auto")), str(options.get("cache_type", "f16")))
    caches = [replace(cache, state_copies=state_copies) for cache in caches]
    wishes = Wishes(options.get("context_length"), context.gpu_layers, n_cpu_moe)
    fit = fit_ggml(context.entry, weights, caches, budget, wishes)
    plan, notes = fit.plan, [*fit.notes]
    ram = plan.at("cpu")
    # The system drops a mapped file's pages when it needs the room, and reads them again. It heeds no cap.
    if 0 < (excess := ram.total - ram.room) <= ram.weights and not context.strict and "cpu" not in budget.capped:
        kept = replace(ram, weights=ram.weights - excess, experts=max(0, ram.experts - excess))
        shares = [kept if share is ram else share for share in plan.shares]
        disk = Share("disk", "Disk", budget.rooms["disk"], excess, holds="what RAM has no room for")
        plan = replace(plan, shares=(*shares, disk))
        notes.append(f"{format_bytes(excess)} of it does not fit in memory, and is read from disk for each step.")
    cure = "Lower context_length or gpu_layers, or choose a smaller model."
    if context.entry.kind == "float":
        cure = "Set precision to 8bit or 4bit, or use the flexgen loader."
    if any(weights.experts) and n_cpu_moe is not None and plan.overdrawn and plan.overdrawn.place != "cpu":
        cure = "Raise n_cpu_moe, or unset it and cpu_moe."
    return replace(fit, plan=plan, notes=(*notes, *check_room(context, plan, budget, cure)))


LLAMA_CPP = Loader(
    "llama.cpp",
    "GGUF files, and float, GPTQ or AWQ folders after a repack. The fastest on a CPU.",
    (
        *loader_options(
            "context_length", "threads", "device", "tokenizer", "chat_template", "base_model", "lora", "lora_scale"
        ),
        *loader_options("embeddings", "precision"),
        *PLACEMENT,
        *EXPERTS,
        *loader_options("speculation", "draft_model", "flash_attention", "cache_type"),
        *VISION,
        *ROPE,
        *HINTS,
    ),
    plan_ggml,
    opening("gguf", "float", *PACKED, *SCALED),
    ("ggml",),
)
