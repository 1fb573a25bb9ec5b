"""Plans for the torch runtime, and the `fp16`, `bf16` and `fp32` loaders."""

from dataclasses import replace
from functools import partial
from typing import Any

from loadstone.errors import LoadError
from loadstone.formats.weight_files import one_for_each_tensor, reads_in_place
from loadstone.models.loaders.base import PACKED, Job, Loader, opening
from loadstone.models.loaders.calibrated import cache_ranges
from loadstone.models.loaders.memory_budget import budget_of, check_room
from loadstone.models.loaders.options import (
    BASE_MODEL,
    CACHE_8BIT,
    CONTEXT_LENGTH,
    DEVICE,
    DRAFT_MODEL,
    HINTS,
    LORA,
    LORA_SCALE,
    PLACEMENT,
    SPECULATION,
    THREADS,
    TOKENIZER,
    Option,
)
from loadstone.models.loaders.weight_formats import TorchWay, float_weights, footprint_of
from loadstone.models.memory.budget import Budget
from loadstone.models.memory.context import fit_context
from loadstone.models.memory.footprint import TORCH_PROGRAM, has_experts
from loadstone.models.memory.layers import Spread, place_torch
from loadstone.models.model import Route
from loadstone.process.scratch import new_scratch
from loadstone.runtimes.configs import TorchRecipe
from loadstone.runtimes.placement import MemoryPlan, Placement

TORCH_OPTIONS = (CONTEXT_LENGTH, THREADS, DEVICE, TOKENIZER, BASE_MODEL, LORA, LORA_SCALE, SPECULATION)
CUSTOM_OPTIONS: tuple[Option, ...] = (CONTEXT_LENGTH, THREADS, DEVICE, TOKENIZER)  # of an extension's loader
PLACED_OPTIONS = (*TORCH_OPTIONS, *PLACEMENT, DRAFT_MODEL, CACHE_8BIT)


def plan_torch(job: Job, way: TorchWay, **quantization: Any) -> Route:
    job.require("torch")
    budget, notes = budget_of(job, TORCH_PROGRAM, use_gpus=job.device != "cpu" and job.gpu_layers != 0)
    if job.gpu_layers and not budget.gpus:
        notes.append("gpu_layers has no effect, as no GPU is used.")
    used = way.gpu_dtype if budget.gpus else way.cpu_dtype
    spread, footprint = _spread(job, way, budget, used), footprint_of(job, way, used)
    if job.options.get("cache_8bit") == "on":
        footprint = replace(footprint, cache_per_token=job.entry.cache_values_per_token)
        quantization["cache_ranges"] = cache_ranges(job)
        notes.append("Its cache is rounded to 8 bits.")
    place = partial(place_torch, footprint, budget, spread)
    plan, placement, fitted = fit_context(job.entry, job.options.get("context_length"), place)
    as_stored = reads_in_place(job.entry.path / job.entry.chosen[0], job.entry.base or job.entry.path)
    plan = replace(plan, written=0 if as_stored and not has_experts(job.checkpoint) else plan.at("disk").weights)
    notes += check_room(job, plan, budget, _cure(job, spread, budget)) + fitted + _describe(placement, spread, way)
    summary = f"PyTorch, {used}"
    if way.label:
        summary = f"PyTorch, {way.label}, computing in {used}"
    elif job.checkpoint.packed:
        summary = f"PyTorch, {job.entry.precision} unpacked to {used}"
    return torch_route(job, way, summary, plan, placement, notes, scratch="disk" in placement.blocks, **quantization)


def torch_route(
    job: Job, way: TorchWay, summary: str, plan: MemoryPlan, placement: Placement, notes: list[str], *, scratch: bool,
    **more: Any,
) -> Route:  # fmt: skip
    entry, main = job.entry, placement.main
    assert job.tokenizer is not None
    used = way.cpu_dtype if main == "cpu" else way.gpu_dtype
    if entry.kind == "float" and not way.label and used != "float32" and entry.precision not in (used, None):
        notes = [*notes, f"The weights are stored as {entry.precision}, and are rounded to {used}."]
    others = [share.name for share in plan.shares if share.weights and share.place != main]
    recipe = TorchRecipe(
        folder=entry.base or entry.path,
        entry_file=entry.path / entry.chosen[0],
        checkpoint=job.checkpoint,
        strict=bool(entry.base or one_for_each_tensor(entry.chosen)),
        tokenizer=job.tokenizer,
        context_length=plan.context_length,
        threads=job.threads,
        dtype=way.gpu_dtype,
        cpu_dtype=way.cpu_dtype,
        device="cpu" if main == "cpu" and job.hardware.gpus else job.device,
        expected_gpu=job.hardware.gpus[main].name if isinstance(main, int) else None,
        trust_remote_code=job.settings.trust_remote_code,
        placement=placement,
        beside="".join(f" and {'disk' if name == 'Disk' else name}" for name in others),
        scratch=new_scratch(job.offload_home) if scratch else None,
        **more,
    )
    return replace(job.route("torch", summary, recipe, notes, plan), scratch=recipe.scratch)


def _spread(job: Job, way: TorchWay, budget: Budget, dtype: str) -> Spread:
    options, packed = job.options, bool(job.checkpoint.packed)
    disk = options.get("disk") == "on"
    asked = disk or options.get("auto_devices") == "on" or options.keys() & {"gpu_memory", "cpu_memory", "gpu_layers"}
    layers = None if job.gpu_layers == -1 else job.gpu_layers
    # Quantized weights are bound to their kernels, and accelerate can stream only floats.
    floats_elsewhere = not job.checkpoint.method and (bool(budget.gpus) or not way.label)
    if job.checkpoint.bitsandbytes and layers and layers < job.entry.layers and budget.gpus:
        raise LoadError(f"{job.entry.name} was saved quantized, so none of it can go to RAM. Unset gpu_layers.")
    if job.checkpoint.bitsandbytes:
        layers = len(float_weights(job.checkpoint, dtype).blocks)
    offloaded = float_weights(job.checkpoint, dtype) if way.label and not packed else None
    devices = job.gpu_layers != -1 or len(budget.gpus) > 1
    return Spread(bool(asked or job.strict) and devices, disk and floats_elsewhere, layers, offloaded, in_place=packed)


def _cure(job: Job, spread: Spread, budget: Budget) -> str:
    if spread.disk:
        return "That is the least with which one block can run. Allow more, or lower context_length."
    if budget.gpus and not spread.devices:
        return "Switch on auto_devices to spread it, use the auto loader, or set device to cpu."
    if job.checkpoint.method:
        return "Quantized weights cannot go to disk on this loader. llama.cpp reads what does not fit from disk."
    if job.options.get("disk") == "on":
        return "Quantized weights cannot go to disk on this loader. Use flexgen, with compress_weight."
    return "Switch on disk, use the auto loader, or choose a smaller model."


def _describe(placement: Placement, spread: Spread, way: TorchWay) -> list[str]:
    blocks, notes = placement.blocks, []
    if placement.main != "cpu" and (in_ram := blocks.count("cpu")):
        how = "and compute on the CPU" if spread.in_place else "and are copied to the GPU for each step"
        form = f"as {way.gpu_dtype}, " if spread.offloaded else ""
        notes.append(f"{in_ram} of its {len(blocks)} layers are in RAM, {form}{how}.")
    if on_disk := blocks.count("disk"):
        notes.append(
            f"{on_disk} of its {len(blocks)} layers are read from disk for each step. flexgen does that faster."
        )
    return notes


def _loader(name: str, dtype: str, description: str) -> Loader:
    plan = partial(plan_torch, way=TorchWay(dtype, dtype))
    return Loader(name, description, (*PLACED_OPTIONS, *HINTS), plan, opening("float", *PACKED), ("torch",))


FP16 = _loader("fp16", "float16", "PyTorch in float16. The usual choice on a GPU.")
BF16 = _loader("bf16", "bfloat16", "PyTorch in bfloat16. As small as fp16, and it cannot overflow.")
FP32 = _loader("fp32", "float32", "PyTorch in float32. The most exact, at twice the memory.")
