"""FlexGen's policy: what given percentages cost, and the best ones for a budget."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

from loadstone.errors import LoadstoneError
from loadstone.models.memory.budget import Budget
from loadstone.models.memory.footprint import Footprint, Weights
from loadstone.models.memory.ledger import Ledger
from loadstone.runtimes.placement import MemoryPlan, Percentages, Place, Policy, Tier

_PARTS = ("weights", "cache", "activations")


@dataclass(frozen=True)
class Streamed:
    footprint: Footprint  # with the weights as floats
    stored: Weights  # as they are kept and fetched
    converted: int  # what is written to disk first, when the model's own files will not do


def parse_percent(text: str) -> Policy:
    words = text.replace(",", " ").replace("%", " ").split()
    if len(words) != 6 or not all(word.isdecimal() and len(word) < 9 for word in words):
        raise LoadstoneError(
            f"percent takes six whole numbers, not '{text[:60]}': the GPU's and the RAM's share of the weights, of the "
            "cache and of the activations, such as 0 50 100 0 100 0. The disk gets the rest of each."
        )
    weights, cache, activations = pairs = [Percentages(int(words[at]), int(words[at + 1])) for at in (0, 2, 4)]
    for part, pair in zip(_PARTS, pairs, strict=True):
        if pair.gpu + pair.cpu > 100:
            raise LoadstoneError(
                f"percent gives the GPU {pair.gpu}% of the {part} and the RAM {pair.cpu}%. Together they can have at "
                "most 100%, and the disk gets the rest."
            )
    if activations.gpu % 100 or activations.cpu % 100:
        raise LoadstoneError("The activations must all be in one place. End percent with 100 0, 0 100 or 0 0.")
    return Policy(weights, cache, "gpu" if activations.gpu else "cpu" if activations.cpu else "disk")


def percent_text(policy: Policy) -> str:
    activations = [100 * (policy.activations == tier) for tier in ("gpu", "cpu")]
    return " ".join(
        f"{n:g}" for n in (policy.weights.gpu, policy.weights.cpu, policy.cache.gpu, policy.cache.cpu, *activations)
    )


def without_gpu(policy: Policy) -> Policy:
    weights, cache = (Percentages(0, pair.gpu + pair.cpu) for pair in (policy.weights, policy.cache))
    activations = "cpu" if policy.activations == "gpu" else policy.activations
    return replace(policy, weights=weights, cache=cache, activations=activations)


def cost(model: Streamed, budget: Budget, policy: Policy, context: int) -> MemoryPlan:
    footprint, main = model.footprint, budget.main
    ledger = Ledger(budget, context, footprint.checkpoints(context))
    places: dict[Tier, Place] = {"gpu": main, "cpu": "cpu", "disk": "disk"}
    weights = footprint.weights
    ledger.add(main if weights.tied or budget.unified else "cpu", weights.table, holds="embeddings")
    ledger.add(main, weights.outer - weights.table, working=footprint.working(context, main != "cpu"), holds="head")
    tiers, fetched, stored = policy.weights.split(footprint.weights.tensors), 0, dict.fromkeys(places, 0)
    for sizes, own_tiers in zip(model.stored.tensors, tiers, strict=True):
        fetched = max(fetched, sum(size for size, tier in zip(sizes, own_tiers, strict=True) if places[tier] != main))
        for size, tier in zip(sizes, own_tiers, strict=True):
            stored[tier] += size
    caches = [*zip(footprint.block_caches(context, main != "cpu"), policy.cache_tiers(len(tiers)), strict=True)]
    cached = {tier: sum(size for size, at in caches if at == tier) for tier in places}
    for tier, place in places.items():
        if stored[tier]:
            ledger.add(place, stored[tier], holds=f"{stored[tier] / sum(stored.values()):.0%} of each layer")
        ledger.add(place, cache=cached[tier])
    expanded = max(footprint.weights.blocks, default=0) if policy.compressed else 0
    visiting_cache = max((size for size, tier in caches if places[tier] != main), default=0)
    ledger.add(main, working=2 * fetched + expanded + visiting_cache)  # this block, and the next
    ledger.add("cpu", working=fetched if main != "cpu" and stored["disk"] else 0)  # on its way to the GPU
    ledger.make_room_to_load(footprint.loading)
    written = cached["disk"] + (stored["disk"] if policy.compressed or model.converted else 0)
    # While it loads, the disk holds every converted block.
    ledger.add("disk", working=model.converted - (stored["disk"] if model.converted and not policy.compressed else 0))
    return ledger.plan(written + ledger.plan().at("disk").working)


def best_policy(model: Streamed, budget: Budget, base: Policy, context: int) -> Policy:
    """The cache comes before the weights, as it has to be written as well as read. It may still not fit."""
    caches = [Percentages(100, 0)] * bool(budget.gpus) + [Percentages(0, 100), Percentages(0, 0)]
    bare = [
        replace(base, weights=Percentages(0, 0), cache=cache, activations="gpu" if budget.gpus else "cpu")
        for cache in caches
    ]

    def overdraws(policy: Policy, *places: Place) -> bool:
        plan = cost(model, budget, policy, context)
        return any(plan.at(place).total > plan.at(place).room for place in places)

    policy = next((policy for policy in bare if not overdraws(policy, budget.main, "cpu")), bare[-1])

    def most(highest: int, place: Place, shares: Callable[[int], Percentages]) -> int:
        def too_much(percent: int) -> bool:
            return overdraws(replace(policy, weights=shares(percent)), place)

        # All of it needs no room for fetching, so it can fit where a little less does not.
        return max(0, bisect_left(range(highest), True, key=too_much) - 1) if too_much(highest) else highest

    on_gpu = most(100, budget.main, lambda percent: Percentages(percent, 0)) if budget.gpus else 0
    in_ram = 0 if budget.unified else most(100 - on_gpu, "cpu", lambda percent: Percentages(on_gpu, percent))
    return replace(policy, weights=Percentages(on_gpu, in_ram))
