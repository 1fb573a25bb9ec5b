"""Shares out whole blocks, as accelerate and llama.cpp run them."""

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
    ledger, main, places = Ledger(budget, context), budget.main, list[Place]()
    cache, working = footprint.block_cache(context), footprint.working(context, main != "cpu")
    offloaded = (spread.offloaded if budget.gpus else None) or footprint.weights
    rest = offloaded.blocks[on_gpus:]
    # accelerate fetches a block one module at a time.
    visiting = max((min(sum(sizes), 2 * max(sizes)) for sizes in offloaded.tensors[on_gpus:]), default=0)
    ledger.add(main, footprint.weights.outer, cache * len(rest), working, holds="embeddings and head")
    ledger.add(main, working=visiting if budget.gpus and not spread.in_place else 0)
    cards = budget.gpus if spread.devices else budget.gpus[:1]
    for number, size in enumerate(footprint.weights.blocks[:on_gpus]):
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


def place_ggml(
    footprint: Footprint, budget: Budget, gpu_layers: int | None, context: int
) -> tuple[MemoryPlan, tuple[int, ...]]:
    """Also how many layers each card takes. llama.cpp gives them the last ones, and counts the head as a layer."""
    most = len(footprint.weights.blocks) + 1 if budget.gpus else 0
    most = most if gpu_layers is None or gpu_layers < 0 else min(most, gpu_layers)
    for on_gpus in range(most, -1 if gpu_layers is None else most - 1, -1):
        ledger, counts = _ggml_ledger(footprint, budget, context, on_gpus)
        if all(ledger.left(gpu) >= 0 for gpu in budget.gpus):
            break
    return ledger.plan(), counts


def _ggml_ledger(footprint: Footprint, budget: Budget, context: int, on_gpus: int) -> tuple[Ledger, tuple[int, ...]]:
    ledger, weights, cache = Ledger(budget, context), footprint.weights, footprint.block_cache(context)
    ledger.add("cpu", weights.table, working=footprint.working(context, False), holds="embeddings")
    head = weights.outer - weights.table
    if on_gpus and weights.tied:  # a GPU needs a copy of its own
        head += weights.table
    items: list[tuple[int, int, int | str]] = [(size, cache, number) for number, size in enumerate(weights.blocks)]
    items.append((head, 0, "head"))
    working, wanted = (
        footprint.working(context, True),
        sum(size + own for size, own, _ in items[len(items) - on_gpus :]),
    )
    # One card is faster than several. It fills them from the last, so that their layers are in order.
    cards = [budget.main] if budget.gpus and wanted + working <= ledger.left(budget.main) else sorted(budget.gpus)[::-1]
    counts = dict.fromkeys(range(max(budget.gpus, default=-1) + 1), 0)
    for taken, (size, own_cache, holds) in enumerate(reversed(items)):
        if taken >= on_gpus:
            ledger.add("cpu", size, own_cache, holds=holds)
            continue
        while cards[1:] and ledger.left(cards[0]) < size + own_cache + (0 if counts[int(cards[0])] else working):
            cards = cards[1:]
        ledger.add(cards[0], size, own_cache, 0 if counts[int(cards[0])] else working, holds=holds)
        counts[int(cards[0])] += 1
    return ledger, tuple(counts.values())
