"""Adds up what a plan puts in each place."""

from collections import defaultdict

from loadstone.models.memory.budget import Budget
from loadstone.runtimes.placement import MemoryPlan, Place, Share


class Ledger:
    def __init__(self, budget: Budget, context: int) -> None:
        self._budget, self._context = budget, context
        self._sums: defaultdict[Place, list[int]] = defaultdict(lambda: [0, 0, 0])
        self._layers: defaultdict[Place, list[int]] = defaultdict(list)
        self._parts: defaultdict[Place, list[str]] = defaultdict(list)

    def add(self, place: Place, weights: int = 0, cache: int = 0, working: int = 0, *, holds: int | str = "") -> None:
        """`holds` is a layer's number, or words."""
        self._sums[place] = [old + new for old, new in zip(self._sums[place], (weights, cache, working), strict=True)]
        if isinstance(holds, int):
            self._layers[place].append(holds + 1)
        elif holds:
            self._parts[place].append(holds)

    def make_room_to_load(self, size: int) -> None:
        """That RAM is free again before the cache and the working memory are needed."""
        self.add("cpu", working=max(0, size - sum(self._sums["cpu"][1:])))

    def left(self, place: Place) -> int:
        return self._room(place) - sum(self._sums[place])

    def plan(self, written: int = 0) -> MemoryPlan:
        shares = map(self._share, self._budget.rooms)
        used = tuple(share for share in shares if share.total or share.place != "disk")
        return MemoryPlan(used, self._context, self._budget.program, written)

    def _share(self, place: Place) -> Share:
        weights, cache, working = self._sums[place]
        return Share(place, self._budget.names[place], self._room(place), weights, cache, working, self._holds(place))

    def _room(self, place: Place) -> int:
        rooms = self._budget.rooms
        if not self._budget.unified or place == "disk":
            return rooms[place]
        if place == "cpu":
            return max(0, rooms["cpu"] - sum(self._sums[self._budget.main]))
        return min(rooms[place], rooms["cpu"] - self._sums["cpu"][2])

    def _holds(self, place: Place) -> str:
        first, last = min(self._layers[place], default=0), max(self._layers[place], default=0)
        layers = [f"layers {first} to {last}" if first < last else f"layer {first}"] if first else []
        return ", ".join([*layers, *self._parts[place]])
