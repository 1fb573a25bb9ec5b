"""Remembers what the runtime has read, so that a prompt's known start is not read again.

Recent texts stay in the runtime's sequences, which share its context. Those that make way are swapped out to RAM.
A model that cannot truncate a text goes back to a state checkpoint, whether the text has been swapped out or not.
Each has an owner, and serves nobody else: a hit shows in the reply's counts and timing, and would give the text away.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

from loadstone.engine.runtime import Checkpointing, Runtime, Snapshot, Swapping
from loadstone.engine.state_checkpoints import Checkpoint, StateCheckpoints

_FEWEST_TO_SWAP = 96
# A branch is swapped out before it is truncated if it is this long, and this share of the whole, which is all copied.
_SHORTEST_BRANCH, _SMALLEST_BRANCH_SHARE = 32, 1 / 16


@dataclass(eq=False)
class Slot:
    number: int
    keys: list[int] = field(default_factory=list)
    owner: str = ""
    stops: list[int] = field(default_factory=list)  # the lengths ahead at which a checkpoint is due, in rising order


@dataclass(eq=False, frozen=True)
class _Swapped:
    keys: list[int]
    owner: str
    snapshot: Snapshot


class PrefixCache:
    def __init__(self, runtime: Runtime, swap_bytes: int = 0) -> None:
        self._runtime, self._swapping = runtime, cast(Swapping, runtime)
        self._swap_bytes = swap_bytes if runtime.facts.swaps else 0
        self._checkpointing = cast(Checkpointing, runtime) if runtime.facts.checkpoint_bytes else None
        self._checkpoints = StateCheckpoints(runtime.facts.checkpoint_bytes, swap_bytes // 2)
        self._slots = [Slot(number) for number in range(runtime.facts.sequences)]
        self._idle = list(self._slots)  # least recently used first
        self._swapped: list[_Swapped] = []  # likewise

    @property
    def has_idle_slot(self) -> bool:
        return bool(self._idle)

    def acquire(self, keys: Sequence[int], owner: str, idle_room: int, boundaries: Sequence[int] = ()) -> Slot:
        """A slot that holds the longest known start of `keys`, and nothing more. The idle ones may keep `idle_room`."""
        if not self._checkpointing:
            return self._take_slot(keys, owner, idle_room)
        known: list[Slot | _Swapped] = [*self._slots, *self._swapped]
        fork = max((shared_length(one.keys, keys) for one in known if one.owner == owner), default=0)
        slot = self._take_slot(keys, owner, idle_room)
        slot.stops = self._checkpoints.plan(keys, owner, len(slot.keys), fork, boundaries)
        self.checkpoint_if_due(slot)
        return slot

    def checkpoint_if_due(self, slot: Slot) -> None:
        if not (self._checkpointing and slot.stops[:1] == [len(slot.keys)]):
            return
        length = slot.stops.pop(0)
        if self._checkpoints.reach(slot.keys, slot.owner, length) < length:
            self._checkpoints.add(Checkpoint(list(slot.keys), slot.owner, self._checkpointing.checkpoint(slot.number)))
            self._make_swap_room(0)

    def discard(self, slot: Slot) -> None:
        """Forget what it has read, checkpoints included."""
        self._checkpoints.discard(slot.keys, slot.owner)
        self.truncate(slot, 0)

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
        self._checkpoints.clear()
        for slot in self._idle:
            self.truncate(slot, 0)

    def truncate(self, slot: Slot, length: int) -> None:
        if length < len(slot.keys):
            del slot.keys[self._runtime.truncate(slot.number, length) :]

    def _take_slot(self, keys: Sequence[int], owner: str, idle_room: int) -> Slot:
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
        target.owner = owner
        self._idle.remove(target)
        self.shrink_idle_to(idle_room)  # a window that is rolled back takes cells of its own
        self._go_back(target, shared[source])
        return target

    def _usable(self, known: Slot | _Swapped, keys: Sequence[int]) -> int:
        length = shared_length(known.keys, keys)
        return self._checkpoints.reach(keys, known.owner, length) if self._needs_checkpoint(known, length) else length

    def _needs_checkpoint(self, known: Slot | _Swapped, length: int) -> bool:
        if not (self._checkpointing and 0 < length < len(known.keys)):
            return False
        return isinstance(known, _Swapped) or not self._checkpointing.can_truncate(known.number, length)

    def _go_back(self, slot: Slot, length: int) -> None:
        """To `length`, or else to the last checkpoint before it."""
        if self._checkpointing and self._needs_checkpoint(slot, length):
            found = self._checkpoints.latest(slot.keys, slot.owner, length)
            if found and self._checkpointing.roll_back(slot.number, len(found.keys), found.state):
                del slot.keys[len(found.keys) :]
                return
            length = 0
        self.truncate(slot, length)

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
        if (size := self._swapping.snapshot_bytes(slot.number)) > self._swap_room:
            return
        outgrown = {swapped for swapped in own if keys[: len(swapped.keys)] == swapped.keys}
        self._swapped = [swapped for swapped in self._swapped if swapped not in outgrown]
        self._make_swap_room(size)
        self._swapped.append(_Swapped(list(keys), slot.owner, self._swapping.snapshot(slot.number)))

    @property
    def _swap_room(self) -> int:
        return self._swap_bytes - self._checkpoints.spare_bytes_used

    def _make_swap_room(self, size: int) -> None:
        while self._swapped and size + sum(swapped.snapshot.nbytes for swapped in self._swapped) > self._swap_room:
            del self._swapped[0]

    def _worth_restoring(self, keys: Sequence[int], owner: str, at_hand: int, room: int) -> _Swapped | None:
        fitting = [swapped for swapped in self._swapped if swapped.owner == owner and len(swapped.keys) <= room]
        gains = {swapped: self._usable(swapped, keys) - at_hand for swapped in fitting}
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
            self._go_back(target, length)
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
