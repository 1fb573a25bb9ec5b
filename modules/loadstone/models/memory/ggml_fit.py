"""Fits a model to memory for llama.cpp. GPU layers come first, then the context, then a more capable cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from loadstone.models.catalog.entry import ModelEntry
from loadstone.models.memory.budget import Budget
from loadstone.models.memory.cache import GgmlCache
from loadstone.models.memory.context import Placed, fit_context
from loadstone.models.memory.footprint import Weights, ggml_footprint
from loadstone.models.memory.ggml_layers import Offload, place_ggml
from loadstone.runtimes.placement import MemoryPlan

_SHARE_FOR_A_LARGER_CACHE = 1 / 8  # of the room that the smallest leaves, in each place
_EXPERTS_FOR_CONTEXT = 10  # those of one layer in so many may join the experts that are in RAM already


@dataclass(frozen=True)
class Wishes:
    """The user's. What is None is chosen."""

    context_length: object = None
    gpu_layers: int | None = None
    n_cpu_moe: int | None = None


@dataclass(frozen=True)
class GgmlFit:
    plan: MemoryPlan
    offload: Offload
    cache: GgmlCache
    notes: tuple[str, ...]


def fit_ggml(
    entry: ModelEntry, weights: Weights, caches: Sequence[GgmlCache], budget: Budget, wishes: Wishes
) -> GgmlFit:
    """`caches` go from the most capable to the smallest."""

    def place(length: int, cache: GgmlCache = caches[-1]) -> Placed[Offload]:
        footprint = ggml_footprint(entry, weights, cache)
        return place_ggml(footprint, budget, length, wishes.gpu_layers, wishes.n_cpu_moe)

    def is_as_fast(shorter: Placed[Offload], longer: Placed[Offload]) -> bool:
        (_, before), (_, after) = shorter, longer
        leeway = len(weights.blocks) // _EXPERTS_FOR_CONTEXT if before.n_cpu_moe else 0
        return after.layers >= before.layers and after.n_cpu_moe <= before.n_cpu_moe + leeway

    smallest, offload, notes = fit_context(entry, wishes.context_length, place, is_as_fast)
    fit = GgmlFit(smallest, offload, caches[-1], tuple(notes))
    for cache in caches[:-1]:
        plan, its_offload = place(smallest.context_length, cache)
        if its_offload == offload and _takes_little_more(plan, smallest):
            return replace(fit, plan=plan, cache=cache)
    return fit


def _takes_little_more(larger: MemoryPlan, smaller: MemoryPlan) -> bool:
    return all(
        share.spare - larger.at(share.place).spare <= max(0, share.spare) * _SHARE_FOR_A_LARGER_CACHE
        for share in smaller.shares
    )
