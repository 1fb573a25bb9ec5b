"""Remembers what the runtime has read, so that a prompt's known start is not read again.

Recent texts stay in the runtime's sequences, which share its context. Those that make way are swapped out to RAM.
Each has an owner, and serves nobody else: a hit shows in the reply's counts and timing, and would give the text away.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

from loadstone.engine.runtime import Runtime, Snapshot, Swapping
from loadstone.engine.state_checkpoints import StateCheckpoints

_FEWEST_TO_SWAP = 96
# A branch is swapped out before it is truncated if it is this long, and this share of the whole, which is all copied.
_SHORTEST_BRANCH, _SMALLEST_BRANCH_SHARE = 32, 1 / 16


@dataclass(eq=False)
class Slot:
    number: int
    keys: list[int] = field(default_factory=list)
    owner: str = ""


@dataclass(eq=False, frozen=True)
class _Swapped:
    keys: list[int]
    owner: str
    snapshot: Snapshot


class PrefixCache:
    def __init__(self, runtime: Runtime, swap_bytes: int = 0) -> None:
        self._runtime, self._swapping = runtime, cast(Swapping, runtime)
        self._swap_bytes = swap_bytes if runtime.facts.swaps else 0
        self._slots = [Slot(number) for number in range(runtime.facts.sequences)]
        self._idle = list(self._slots)  # least recently used first
        self._swapped: list[_Swapped] = []  # likewise

    @property
    def has_idle_slot(self) -> bool:
        return bool(self._idle)

    def acquire(self, keys: Sequence[int], owner: str, idle_room: int) -> Slot:
        """A slot that holds the longest known start of `keys`, and nothing more. The idle ones may keep `idle_room`."""
        shared = {slot: self._usable(slot, keys) if slot.owner == owner else 0 for slot in self._slots}
        source = max(self._slots, key=lambda slot: (shared[slot], slot in self._idle, -len(slot.keys)))
        if swapped := self._worth_restoring(keys, owner, shared[source], idle_room + len(keys)):
            return self._swap_in(swapped, keys, idle_room)
        # A slot that goes on to say much else belongs to another chat, which may come back: work on a copy.
        same_chat = source in self._idle and 2 * shared[source] >= len(source.keys)
        target = source if same_chat else self._spare_slot()
        if target is not source:
            self._evict(target)
        elif len(source.keys) - shared[source] >= max(_SHORTEST_BRANCH, len(source.keys) * _SMALLEST_BRANCH_SHARE):
            self._swap_out(source)
        if target is not source and shared[source]:
            self._runtime.copy(source.number, target.number)
            target.keys = list(source.keys)
        self.truncate(target, shared[source])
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
        self._swapped.clear()
        for slot in self._idle:
            self.truncate(slot, 0)

    def truncate(self, slot: Slot, length: int) -> None:
        if length < len(slot.keys):
            del slot.keys[self._runtime.truncate(slot.number, length) :]

    def _usable(self, slot: Slot, keys: Sequence[int]) -> int:
        runtime, length = self._runtime, shared_length(slot.keys, keys)
        return (
            runtime.reach(slot.number, length)
            if length < len(slot.keys) and isinstance(runtime, StateCheckpoints)
            else length
        )

    def _spare_slot(self) -> Slot:
        return next((slot for slot in self._idle if not slot.keys), self._idle[0])

    def _evict(self, slot: Slot) -> None:
        self._swap_out(slot)
        self.truncate(slot, 0)

    def _swap_out(self, slot: Slot) -> None:
        keys = slot.keys
        if len(keys) < _FEWEST_TO_SWAP or not self._swap_bytes:
            return
        own = [swapped for swapped in self._swapped if swapped.owner == slot.owner]
        if any(swapped.keys[: len(keys)] == keys for swapped in own):
            return
        if (size := self._swapping.snapshot_bytes(slot.number)) > self._swap_bytes:
            return
        outgrown = {swapped for swapped in own if keys[: len(swapped.keys)] == swapped.keys}
        self._swapped = [swapped for swapped in self._swapped if swapped not in outgrown]
        while size + sum(swapped.snapshot.nbytes for swapped in self._swapped) > self._swap_bytes:
            del self._swapped[0]
        self._swapped.append(_Swapped(list(keys), slot.owner, self._swapping.snapshot(slot.number)))

    def _worth_restoring(self, keys: Sequence[int], owner: str, at_hand: int, room: int) -> _Swapped | None:
        fitting = [swapped for swapped in self._swapped if swapped.owner == owner and len(swapped.keys) <= room]
        gains = {swapped: shared_length(swapped.keys, keys) - at_hand for swapped in fitting}
        worthwhile = [one for one in fitting if gains[one] >= max(_SHORTEST_BRANCH, len(one.keys) / 64)]
        return max(worthwhile, key=lambda swapped: (gains[swapped], -len(swapped.keys)), default=None)

    def _swap_in(self, swapped: _Swapped, keys: Sequence[int], idle_room: int) -> Slot:
        self._swapped.remove(swapped)  # or making room could push it out
        self._evict(target := self._spare_slot())
        target.owner = swapped.owner
        self._idle.remove(target)
        self.shrink_idle_to(idle_room + len(keys) - len(swapped.keys))
        if self._swapping.restore(target.number, swapped.snapshot):
            target.keys = list(swapped.keys)
            length = shared_length(swapped.keys, keys)
            if len(swapped.keys) - length >= _SHORTEST_BRANCH:
                self._swap_out(target)
            self.truncate(target, length)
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
