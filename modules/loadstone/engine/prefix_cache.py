"""Remembers what the runtime has read, so that a prompt's known start is not read again.

Recent texts stay in the runtime's sequences, which share its context. Those that have to make way are parked in RAM.
Each has an owner, and serves nobody else: a hit shows in the reply's counts and timing, and would give the text away.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

from loadstone.engine.runtime import Parking, Runtime, Snapshot
from loadstone.engine.state_checkpoints import Rewinding

_FEWEST_TO_PARK = 96
# A branch is parked before it is cut off if it is this long, and this share of the whole: parking copies the whole.
_SHORTEST_BRANCH, _SMALLEST_BRANCH_SHARE = 32, 1 / 16


@dataclass(eq=False)
class Slot:
    number: int
    keys: list[int] = field(default_factory=list)
    owner: str = ""


@dataclass(eq=False, frozen=True)
class _Parked:
    keys: list[int]
    owner: str
    snapshot: Snapshot


class PrefixCache:
    def __init__(self, runtime: Runtime, parking_bytes: int = 0) -> None:
        self._runtime, self._parking = runtime, cast(Parking, runtime)
        self._parking_bytes = parking_bytes if runtime.facts.parks else 0
        self._slots = [Slot(number) for number in range(runtime.facts.sequences)]
        self._idle = list(self._slots)  # least recently used first
        self._parked: list[_Parked] = []  # likewise

    @property
    def has_idle_slot(self) -> bool:
        return bool(self._idle)

    def acquire(self, keys: Sequence[int], owner: str, idle_room: int) -> Slot:
        """A slot that holds the longest known start of `keys`, and nothing more. The idle ones may keep `idle_room`."""
        shared = {slot: self._usable(slot, keys) if slot.owner == owner else 0 for slot in self._slots}
        source = max(self._slots, key=lambda slot: (shared[slot], slot in self._idle, -len(slot.keys)))
        if parked := self._worth_restoring(keys, owner, shared[source], idle_room + len(keys)):
            return self._restore(parked, keys, idle_room)
        # A slot that goes on to say much else belongs to another chat, which may come back: work on a copy.
        same_chat = source in self._idle and 2 * shared[source] >= len(source.keys)
        target = source if same_chat else self._spare_slot()
        if target is not source:
            self._evict(target)
        elif len(source.keys) - shared[source] >= max(_SHORTEST_BRANCH, len(source.keys) * _SMALLEST_BRANCH_SHARE):
            self._park(source)
        if target is not source and shared[source]:
            self._runtime.copy(source.number, target.number)
            target.keys = list(source.keys)
        self.cut(target, shared[source])
        target.owner = owner
        self._idle.remove(target)
        return target

    def release(self, slot: Slot) -> None:
        self._idle.append(slot)

    def shrink_idle_to(self, positions: int) -> None:
        excess = sum(len(slot.keys) for slot in self._idle) - positions
        for slot in self._idle:
            if excess <= 0:
                return
            excess -= len(slot.keys)
            self._evict(slot)

    def clear(self) -> None:
        self._parked.clear()
        for slot in self._idle:
            self.cut(slot, 0)

    def cut(self, slot: Slot, length: int) -> None:
        if length < len(slot.keys):
            del slot.keys[self._runtime.cut(slot.number, length) :]

    def _usable(self, slot: Slot, keys: Sequence[int]) -> int:
        runtime, length = self._runtime, shared_length(slot.keys, keys)
        return (
            runtime.reach(slot.number, length) if length < len(slot.keys) and isinstance(runtime, Rewinding) else length
        )

    def _spare_slot(self) -> Slot:
        return next((slot for slot in self._idle if not slot.keys), self._idle[0])

    def _evict(self, slot: Slot) -> None:
        self._park(slot)
        self.cut(slot, 0)

    def _park(self, slot: Slot) -> None:
        keys = slot.keys
        if len(keys) < _FEWEST_TO_PARK or not self._parking_bytes:
            return
        own = [parked for parked in self._parked if parked.owner == slot.owner]
        if any(parked.keys[: len(keys)] == keys for parked in own):
            return
        if (size := self._parking.snapshot_bytes(slot.number)) > self._parking_bytes:
            return
        outgrown = {parked for parked in own if keys[: len(parked.keys)] == parked.keys}
        self._parked = [parked for parked in self._parked if parked not in outgrown]
        while size + sum(parked.snapshot.nbytes for parked in self._parked) > self._parking_bytes:
            del self._parked[0]
        self._parked.append(_Parked(list(keys), slot.owner, self._parking.snapshot(slot.number)))

    def _worth_restoring(self, keys: Sequence[int], owner: str, at_hand: int, room: int) -> _Parked | None:
        fitting = [parked for parked in self._parked if parked.owner == owner and len(parked.keys) <= room]
        gains = {parked: shared_length(parked.keys, keys) - at_hand for parked in fitting}
        worthwhile = [one for one in fitting if gains[one] >= max(_SHORTEST_BRANCH, len(one.keys) / 64)]
        return max(worthwhile, key=lambda parked: (gains[parked], -len(parked.keys)), default=None)

    def _restore(self, parked: _Parked, keys: Sequence[int], idle_room: int) -> Slot:
        self._parked.remove(parked)  # or making room could push it out
        self._evict(target := self._spare_slot())
        target.owner = parked.owner
        self._idle.remove(target)
        self.shrink_idle_to(idle_room + len(keys) - len(parked.keys))
        if self._parking.restore(target.number, parked.snapshot):
            target.keys = list(parked.keys)
            length = shared_length(parked.keys, keys)
            if len(parked.keys) - length >= _SHORTEST_BRANCH:
                self._park(target)
            self.cut(target, length)
        return target


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Both are lists. Comparing slices is many times faster than a loop."""
    shortest = min(len(first), len(second))
    if first[:shortest] == second[:shortest]:
        return shortest
    end = 8
    while first[:end] == second[:end]:
        end *= 4
    return bisect_left(range(1, end + 1), True, key=lambda length: first[:length] != second[:length])
