"""The `flexgen` loader: FlexGen's offloading policy, for any decoder."""

from dataclasses import replace

from loadstone.formats.tensors import TYPE_BYTES
from loadstone.models.loaders.base import LoadContext, Loader, opening
from loadstone.models.loaders.memory_budget import check_room, torch_budget_of
from loadstone.models.loaders.options import loader_options
from loadstone.models.loaders.pytorch import TORCH_OPTIONS, torch_plan
from loadstone.models.loaders.vision import plan_tower
from loadstone.models.loaders.weight_formats import DTYPES, WeightFormat, converted_bytes, footprint_of, sized_weights
from loadstone.models.memory.context import fit_context
from loadstone.models.memory.footprint import TORCH_PROGRAM
from loadstone.models.memory.streaming import Streamed, best_policy, cost, parse_percent, percent_text, without_gpu
from loadstone.models.plan import LoadPlan
from loadstone.runtimes.placement import MemoryPlan, Percentages, Placement, Policy, compressed_size, is_compressible


def plan_flexgen(context: LoadContext) -> LoadPlan:
    context.require("torch")
    budget, notes = torch_budget_of(context, TORCH_PROGRAM, use_gpus=context.device != "cpu")
    budget = replace(budget, rooms={at: room for at, room in budget.rooms.items() if at not in budget.gpus[1:]})
    dtype = DTYPES.get(str(context.options.get("dtype"))) or context.entry.precision or "float32"
    weight_format, compressed = WeightFormat(dtype, dtype), context.options.get("compress_weight") == "on"
    sight = plan_tower(context, budget, dtype, streams=True)
    budget, notes = sight.budget, [*notes, *sight.notes]
    given = parse_percent(str(context.options["percent"])) if "percent" in context.options else None
    if given and not budget.gpus and given != without_gpu(given):
        given = without_gpu(given)
        notes.append("No GPU is used, so its shares go to RAM.")
    base = given or Policy(Percentages(0, 0), Percentages(0, 0), "cpu")
    can_pin = bool(budget.gpus) and not budget.unified
    base = replace(base, pinned=can_pin and context.options.get("pin_weight") != "off", compressed=compressed)

    def stored_size(_: str, shape: tuple[int, ...]) -> int | None:
        return compressed_size(shape, TYPE_BYTES[dtype]) if compressed and is_compressible(shape) else None

    stored = sized_weights(context.checkpoint, dtype, stored_size)
    model = Streamed(footprint_of(context, weight_format, dtype), stored, converted_bytes(context, dtype))

    def place(length: int) -> tuple[MemoryPlan, Policy]:
        policy = base if given else best_policy(model, budget, base, length)
        return cost(model, budget, policy, length), policy

    plan, policy, fitted = fit_context(context.entry, context.options.get("context_length"), place)
    least = "That is the least with which its blocks can stream. Allow more, or lower context_length."
    notes += check_room(context, plan, budget, "Lower percent, or leave it unset." if given else least) + fitted
    summary = f"FlexGen's policy, {dtype}{' rounded to 4-bit groups of 64' if compressed else ''}"
    summary += f", percent {percent_text(policy)}"
    return torch_plan(
        context,
        weight_format,
        summary,
        plan,
        Placement(budget.main),
        notes,
        scratch=True,
        policy=policy,
        vision=sight.vision,
    )


FLEXGEN = Loader(
    "flexgen",
    "Streams a model that is larger than memory from RAM and disk, fetching each layer while the last one computes.",
    (
        *TORCH_OPTIONS,
        *loader_options("gpu_memory", "cpu_memory", "percent", "compress_weight", "pin_weight", "dtype", "draft_model"),
    ),
    plan_flexgen,
    opening("float"),
    ("torch",),
)
