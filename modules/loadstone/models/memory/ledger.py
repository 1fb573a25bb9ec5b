"""Adds up what a plan puts in each place."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from loadstone.models.memory.budget import Budget
from loadstone.runtimes.placement import MemoryPlan, Place, Share


class Ledger:
    def __init__(self, budget: Budget, context: int, checkpoints: int = 0) -> None:
        self._budget, self._context, self._checkpoints = budget, context, checkpoints
        self._sums: defaultdict[Place, list[int]] = defaultdict(lambda: [0, 0, 0])
        self._layers: defaultdict[Place, list[int]] = defaultdict(list)
        self._parts: defaultdict[Place, list[str]] = defaultdict(list)
        self._experts: dict[int, int] = {}
        for part in budget.reserved:
            self.add(part.place, part.weights, working=part.working, holds=part.holds)

    def add(self, place: Place, weights: int = 0, cache: int = 0, working: int = 0, *, holds: int | str = "") -> None:
        """`holds` is a layer's number, or words."""
        self._sums[place] = [old + new for old, new in zip(self._sums[place], (weights, cache, working), strict=True)]
        if isinstance(holds, int):
            self._layers[place].append(holds + 1)
        elif holds:
            self._parts[place].append(holds)

    def add_experts(self, layer: int, size: int) -> None:
        """In RAM, of a layer that is otherwise on a GPU."""
        self.add("cpu", size)
        self._experts[layer + 1] = size

    def make_room_to_load(self, size: int) -> None:
        """That RAM is free again before the cache and the working memory are needed."""
        self.add("cpu", working=max(0, size - sum(self._sums["cpu"][1:]) - self._checkpoints))

    def left(self, place: Place) -> int:
        return self._room(place) - sum(self._sums[place]) - (self._checkpoints if place == "cpu" else 0)

    def plan(self, written: int = 0) -> MemoryPlan:
        shares = map(self._share, self._budget.rooms)
        used = tuple(share for share in shares if share.total or share.place != "disk")
        return MemoryPlan(used, self._context, self._budget.program, written)

    def _share(self, place: Place) -> Share:
        weights, cache, working = self._sums[place]
        share = Share(place, self._budget.names[place], self._room(place), weights, cache, working, self._holds(place))
        if place != "cpu":
            return share
        return replace(share, experts=sum(self._experts.values()), checkpoints=self._checkpoints)

    def _room(self, place: Place) -> int:
        rooms = self._budget.rooms
        if not self._budget.unified or place == "disk":
            return rooms[place]
        if place == "cpu":
            return max(0, rooms["cpu"] - sum(self._sums[self._budget.main]))
        return min(rooms[place], rooms["cpu"] - self._sums["cpu"][2] - self._checkpoints)

    def _holds(self, place: Place) -> str:
        layers = _span(self._layers[place])
        if place == "cpu" and self._experts:
            return ", ".join(filter(None, [layers, f"the experts of {_span(self._experts)}", *self._parts[place]]))
        if moved := self._experts.keys() & self._layers[place]:
            layers += " without their experts" if len(moved) == len(self._layers[place]) else ", some without experts"
        return ", ".join(filter(None, [layers, *self._parts[place]]))


def _span(layers: Collection[int]) -> str:
    if not layers:
        return ""
    return f"layers {min(layers)} to {max(layers)}" if len(layers) > 1 else f"layer {min(layers)}"
