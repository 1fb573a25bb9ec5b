"""Plans for the torch runtime, and the `fp16`, `bf16` and `fp32` loaders."""

from dataclasses import replace
from functools import partial
from typing import Any

from loadstone.errors import LoadError
from loadstone.formats.weight_files import one_for_each_tensor, reads_in_place
from loadstone.models.loaders.base import PACKED, SCALED, LoadContext, Loader, opening
from loadstone.models.loaders.calibrated import cache_ranges
from loadstone.models.loaders.memory_budget import check_room, torch_budget_of
from loadstone.models.loaders.options import HINTS, PLACEMENT, ROPE, VISION, loader_options
from loadstone.models.loaders.rope_scaling import rope_notes
from loadstone.models.loaders.vision import plan_tower
from loadstone.models.loaders.weight_formats import WeightFormat, float_weights, footprint_of
from loadstone.models.memory.budget import Budget
from loadstone.models.memory.context import fit_context
from loadstone.models.memory.footprint import TORCH_PROGRAM, has_experts, torch_caches
from loadstone.models.memory.layers import Spread, place_torch
from loadstone.models.plan import LoadPlan
from loadstone.process.scratch import new_scratch
from loadstone.runtimes.configs import TorchConfig
from loadstone.runtimes.placement import MemoryPlan, Placement

TORCH_OPTIONS = (
    *loader_options("context_length", "threads", "device", "tokenizer", "base_model", "lora", "lora_scale"),
    *loader_options("chat_template", "speculation"),
    *VISION,
    *ROPE,
)
# Those of an extension's loader.
CUSTOM_OPTIONS = loader_options("context_length", "threads", "device", "tokenizer", "chat_template")
PLACED_OPTIONS = (*TORCH_OPTIONS, *PLACEMENT, *loader_options("draft_model", "cache_8bit"))


def plan_torch(context: LoadContext, weight_format: WeightFormat, **quantization: Any) -> LoadPlan:
    context.require("torch")
    budget, notes = torch_budget_of(
        context, TORCH_PROGRAM, use_gpus=context.device != "cpu" and context.gpu_layers != 0
    )
    if context.gpu_layers and not budget.gpus:
        notes.append("gpu_layers has no effect, as no GPU is used.")
    used = weight_format.gpu_dtype if budget.gpus else weight_format.cpu_dtype
    if "custom" not in quantization:
        sight = plan_tower(context, budget, used)
        budget, quantization["vision"], notes = sight.budget, sight.vision, [*notes, *sight.notes]
    spread, footprint = _spread(context, weight_format, budget, used), footprint_of(context, weight_format, used)
    if context.options.get("cache_8bit") == "on":
        footprint = replace(footprint, caches=torch_caches(context.entry, 1))
        quantization["cache_ranges"] = cache_ranges(context)
        notes.append("Its cache is rounded to 8 bits.")
    place = partial(place_torch, footprint, budget, spread)
    plan, placement, fitted = fit_context(context.entry, context.options.get("context_length"), place)
    as_stored = reads_in_place(context.entry.path / context.entry.chosen[0], context.entry.base or context.entry.path)
    plan = replace(plan, written=0 if as_stored and not has_experts(context.checkpoint) else plan.at("disk").weights)
    notes += (
        check_room(context, plan, budget, _cure(context, spread, budget))
        + fitted
        + _describe(placement, spread, weight_format)
    )
    summary = f"PyTorch, {used}"
    if weight_format.label:
        summary = f"PyTorch, {weight_format.label}, computing in {used}"
    elif context.checkpoint.packed or context.checkpoint.scaled:
        summary = f"PyTorch, {context.entry.precision} unpacked to {used}"
    return torch_plan(
        context, weight_format, summary, plan, placement, notes, scratch="disk" in placement.blocks, **quantization
    )


def torch_plan(
    context: LoadContext, weight_format: WeightFormat, summary: str, plan: MemoryPlan, placement: Placement,
    notes: list[str], *, scratch: bool, **more: Any,
) -> LoadPlan:  # fmt: skip
    entry, main = context.entry, placement.main
    assert context.tokenizer is not None
    used = weight_format.cpu_dtype if main == "cpu" else weight_format.gpu_dtype
    if entry.kind == "float" and not weight_format.label and used != "float32" and entry.precision not in (used, None):
        notes = [*notes, f"The weights are stored as {entry.precision}, and are rounded to {used}."]
    notes = [*notes, *rope_notes(entry, context.options)]
    others = [share.name for share in plan.shares if share.weights and share.place != main]
    runtime_config = TorchConfig(
        folder=entry.base or entry.path,
        entry_file=entry.path / entry.chosen[0],
        checkpoint=context.checkpoint,
        strict=bool(entry.base or one_for_each_tensor(entry.chosen)),
        tokenizer=context.tokenizer,
        context_length=plan.context_length,
        threads=context.threads,
        dtype=weight_format.gpu_dtype,
        cpu_dtype=weight_format.cpu_dtype,
        device="cpu" if main == "cpu" and context.hardware.gpus else context.device,
        expected_gpu=context.hardware.gpus[main].name if isinstance(main, int) else None,
        trust_remote_code=context.settings.trust_remote_code,
        placement=placement,
        beside="".join(f" and {'disk' if name == 'Disk' else name}" for name in others),
        scratch=new_scratch(context.offload_home) if scratch else None,
        rope_scaling=entry.rope_scaling,
        measurements=context.settings.measurement_dir,
        **more,
    )
    return replace(context.make_plan("torch", summary, runtime_config, notes, plan), scratch=runtime_config.scratch)


def _spread(context: LoadContext, weight_format: WeightFormat, budget: Budget, dtype: str) -> Spread:
    options, packed = context.options, bool(context.checkpoint.packed)
    disk = options.get("disk") == "on"
    asked = disk or options.get("auto_devices") == "on" or options.keys() & {"gpu_memory", "cpu_memory", "gpu_layers"}
    layers = None if context.gpu_layers == -1 else context.gpu_layers
    # Quantized weights are bound to their kernels, and accelerate can stream only floats.
    floats_elsewhere = not context.checkpoint.method and (bool(budget.gpus) or not weight_format.label)
    if context.checkpoint.bitsandbytes and layers and layers < context.entry.layers and budget.gpus:
        raise LoadError(f"{context.entry.name} was saved quantized, so none of it can go to RAM. Unset gpu_layers.")
    if context.checkpoint.bitsandbytes:
        layers = len(float_weights(context.checkpoint, dtype).blocks)
    offloaded = float_weights(context.checkpoint, dtype) if weight_format.label and not packed else None
    devices = context.gpu_layers != -1 or len(budget.gpus) > 1
    return Spread(
        bool(asked or context.strict) and devices, disk and floats_elsewhere, layers, offloaded, in_place=packed
    )


def _cure(context: LoadContext, spread: Spread, budget: Budget) -> str:
    if spread.disk:
        return "That is the least with which one block can run. Allow more, or lower context_length."
    if budget.gpus and not spread.devices:
        return "Switch on auto_devices to spread it, use the auto loader, or set device to cpu."
    if context.checkpoint.method:
        return "Quantized weights cannot go to disk on this loader. llama.cpp reads what does not fit from disk."
    if context.options.get("disk") == "on":
        return "Quantized weights cannot go to disk on this loader. Use flexgen, with compress_weight."
    return "Switch on disk, use the auto loader, or choose a smaller model."


def _describe(placement: Placement, spread: Spread, weight_format: WeightFormat) -> list[str]:
    blocks, notes = placement.blocks, []
    if placement.main != "cpu" and (in_ram := blocks.count("cpu")):
        how = "and compute on the CPU" if spread.in_place else "and are copied to the GPU for each step"
        form = f"as {weight_format.gpu_dtype}, " if spread.offloaded else ""
        notes.append(f"{in_ram} of its {len(blocks)} layers are in RAM, {form}{how}.")
    if on_disk := blocks.count("disk"):
        notes.append(
            f"{on_disk} of its {len(blocks)} layers are read from disk for each step. flexgen does that faster."
        )
    return notes


def _loader(name: str, dtype: str, description: str) -> Loader:
    plan = partial(plan_torch, weight_format=WeightFormat(dtype, dtype))
    return Loader(name, description, (*PLACED_OPTIONS, *HINTS), plan, opening("float", *PACKED, *SCALED), ("torch",))


FP16 = _loader("fp16", "float16", "PyTorch in float16. The usual choice on a GPU.")
BF16 = _loader("bf16", "bfloat16", "PyTorch in bfloat16. As small as fp16, and it cannot overflow.")
FP32 = _loader("fp32", "float32", "PyTorch in float32. The most exact, at twice the memory.")
