"""Shares out whole blocks, as accelerate runs them."""

from dataclasses import dataclass

from loadstone.models.memory.budget import Budget
from loadstone.models.memory.footprint import Footprint, Weights
from loadstone.models.memory.ledger import Ledger
from loadstone.runtimes.placement import MemoryPlan, Place, Placement


@dataclass(frozen=True)
class Spread:
    """How far a torch model may go beyond its main device."""

    devices: bool = False  # to other GPUs, and to RAM
    disk: bool = False
    gpu_layers: int | None = None
    offloaded: Weights | None = None  # as they are off the GPU, where that differs
    in_place: bool = False  # a block in RAM computes there. accelerate copies it to the main GPU for each step


def place_torch(footprint: Footprint, budget: Budget, spread: Spread, context: int) -> tuple[MemoryPlan, Placement]:
    """As many blocks as fit go to the GPUs, then to RAM, then to disk. The plan may be overdrawn."""
    count = len(footprint.weights.blocks)
    most = count if spread.gpu_layers is None else min(count, spread.gpu_layers)
    fixed = spread.gpu_layers is not None or not spread.devices
    for on_gpus in range(most, most - 1 if fixed else -1, -1) if budget.gpus else [0]:
        ledger, places = _torch_ledger(footprint, budget, spread, context, on_gpus)
        if all(ledger.left(gpu) >= 0 for gpu in budget.gpus):
            break
    alone = set(places) <= {budget.main}
    return ledger.plan(), Placement(budget.main, () if alone else tuple(places))


def _torch_ledger(
    footprint: Footprint, budget: Budget, spread: Spread, context: int, on_gpus: int
) -> tuple[Ledger, list[Place]]:
    ledger, main, places = Ledger(budget, context, footprint.checkpoints(context)), budget.main, list[Place]()
    caches, working = footprint.block_caches(context, main != "cpu"), footprint.working(context, main != "cpu")
    offloaded = (spread.offloaded if budget.gpus else None) or footprint.weights
    rest = offloaded.blocks[on_gpus:]
    # accelerate fetches a block one module at a time.
    visiting = max((min(sum(sizes), 2 * max(sizes)) for sizes in offloaded.tensors[on_gpus:]), default=0)
    ledger.add(main, footprint.weights.outer, sum(caches[on_gpus:]), working, holds="embeddings and head")
    ledger.add(main, working=visiting if budget.gpus and not spread.in_place else 0)
    cards = budget.gpus if spread.devices else budget.gpus[:1]
    for number, size in enumerate(footprint.weights.blocks[:on_gpus]):
        cache = caches[number]
        while cards[1:] and ledger.left(cards[0]) < size + cache + (0 if cards[0] in (main, *places) else working):
            cards = cards[1:]
        ledger.add(cards[0], size, working=0 if cards[0] in (main, *places) else working, holds=number)
        ledger.add(main if spread.in_place else cards[0], cache=cache)
        places.append(cards[0])
    ledger.make_room_to_load(footprint.loading)
    if spills := spread.disk and sum(rest) > ledger.left("cpu"):
        ledger.add("cpu", working=visiting)
    for number, size in enumerate(rest, on_gpus):
        places.append("disk" if spills and (places[-1:] == ["disk"] or size > ledger.left("cpu")) else "cpu")
        ledger.add(places[-1], size, holds=number)
    return ledger, places
