"""Shares out a model's layers and experts as llama.cpp runs them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from loadstone.models.memory.budget import Budget
from loadstone.models.memory.footprint import Footprint, Weights
from loadstone.models.memory.ledger import Ledger
from loadstone.runtimes.placement import MemoryPlan


@dataclass(frozen=True)
class Offload:
    """What goes to the GPUs: the last layers, of which the head is one, but for the experts of the first."""

    per_card: tuple[int, ...]
    n_cpu_moe: int = 0

    @property
    def layers(self) -> int:
        return sum(self.per_card)


class _Layer(NamedTuple):
    weights: int
    cache: int
    holds: int | str
    experts: int = 0  # that stay in RAM, wherever the rest goes


def place_ggml(
    footprint: Footprint, budget: Budget, context: int, gpu_layers: int | None = None, n_cpu_moe: int | None = None
) -> tuple[MemoryPlan, Offload]:
    """Whichever of `gpu_layers` and `n_cpu_moe` is None is chosen for the fastest fit. The plan may be overdrawn."""
    weights, blocks = footprint.weights, len(footprint.weights.blocks)
    most = blocks + 1 if budget.gpus else 0
    most = most if gpu_layers is None or gpu_layers < 0 else min(most, gpu_layers)
    layer_counts = range(most, -1, -1) if gpu_layers is None else [most]

    def first_to_fit(tries: Sequence[tuple[int, int]]) -> tuple[Ledger, Offload]:
        for on_gpus, in_ram in tries:
            ledger, offload = _fill(footprint, budget, context, on_gpus, in_ram)
            if fits(ledger):
                break
        return ledger, offload

    def fits(ledger: Ledger) -> bool:
        return all(ledger.left(gpu) >= 0 for gpu in budget.gpus)

    ledger, offload = first_to_fit([(count, n_cpu_moe or 0) for count in layer_counts])
    # Where the GPU's memory is RAM, moving experts makes no room.
    may_move_experts = n_cpu_moe is None and any(weights.experts) and not budget.unified
    if may_move_experts and (offload.layers < most or not fits(ledger)):
        more_experts = [(most, count) for count in range(1, blocks)]
        other, its_offload = first_to_fit(more_experts + [(count, blocks) for count in layer_counts])
        before, after = (_read_from_ram(footprint, context, one) for one in (offload, its_offload))
        if fits(other) and (not fits(ledger) or after < before):
            ledger, offload = other, its_offload
    return ledger.plan(), offload


def _read_from_ram(footprint: Footprint, context: int, offload: Offload) -> float:
    """The bytes for each token of a reply. RAM is far slower than a GPU's memory, so they decide its speed."""
    weights, total = footprint.weights, 0.0
    first_on_gpu = len(weights.blocks) + 1 - offload.layers
    for number, cache in enumerate(footprint.block_caches(context, True)):
        experts = weights.experts_of(number)
        if number < first_on_gpu:
            total += weights.blocks[number] - experts + cache / 2  # a chat that has filled half of the context
        if number < max(first_on_gpu, offload.n_cpu_moe):
            total += experts * footprint.experts_used
    return total


def _fill(footprint: Footprint, budget: Budget, context: int, on_gpus: int, n_cpu_moe: int) -> tuple[Ledger, Offload]:
    ledger, weights = Ledger(budget, context, footprint.checkpoints(context)), footprint.weights
    ledger.add("cpu", weights.table, working=footprint.working(context, False), holds="embeddings")
    if weights.per_layer_table:
        ledger.add("cpu", weights.per_layer_table, holds="per-layer embeddings")
    layers = _layers(weights, footprint.block_caches(context, bool(on_gpus)), on_gpus, n_cpu_moe)
    offloaded = layers[len(layers) - on_gpus :]
    for layer in layers[: len(layers) - on_gpus]:
        ledger.add("cpu", layer.weights + layer.experts, layer.cache, holds=layer.holds)

    # To read a prompt, a GPU takes copies of the experts that are in RAM, a tensor at a time.
    splits = any(layer.experts for layer in offloaded)
    working = footprint.working(context, True) + (max(map(max, filter(None, weights.experts))) if splits else 0)
    wanted = working + sum(layer.weights + layer.cache for layer in offloaded)
    # One card is faster than several. It fills them from the last, so that their layers are in order.
    cards = budget.gpus[:1] if budget.gpus and wanted <= ledger.left(budget.main) else sorted(budget.gpus)[::-1]
    counts = dict.fromkeys(range(max(budget.gpus, default=-1) + 1), 0)
    for layer in reversed(offloaded):
        while cards[1:] and ledger.left(cards[0]) < layer.weights + layer.cache + (0 if counts[cards[0]] else working):
            cards = cards[1:]
        ledger.add(cards[0], layer.weights, layer.cache, 0 if counts[cards[0]] else working, holds=layer.holds)
        counts[cards[0]] += 1
        if layer.experts:
            ledger.add_experts(int(layer.holds), layer.experts)
    return ledger, Offload(tuple(counts.values()), min(n_cpu_moe, len(weights.blocks)) if splits else 0)


def _layers(weights: Weights, caches: Sequence[int], on_gpus: int, n_cpu_moe: int) -> list[_Layer]:
    layers = []
    for number, (size, cache) in enumerate(zip(weights.blocks, caches, strict=True)):
        experts = weights.experts_of(number) if number < n_cpu_moe else 0
        layers.append(_Layer(size - experts, cache, number if size else "", experts))
    copy = weights.table if on_gpus and weights.tied else 0  # a GPU needs one of its own
    return [*layers, _Layer(weights.head + copy, 0, "head")]
