"""Remembers what the runtime has read, so that a prompt's known start is not read again.

Recent texts stay in the runtime's sequences, which share its context. Those that make way are swapped out to RAM.
Long ones are also saved to disk, for the next worker.
A model that cannot truncate a text goes back to a state checkpoint, whether the text has been swapped out or not.
Each has an owner, and serves nobody else: a hit shows in the reply's counts and timing, and would give the text away.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from loadstone.engine.disk.folders import is_kept
from loadstone.engine.disk.store import PrefixStore, Stored
from loadstone.engine.runtime import Checkpointing, Runtime, Snapshot, Swapping
from loadstone.engine.state_checkpoints import Checkpoint, StateCheckpoints

_FEWEST_TO_SWAP = 96
# A branch is swapped out before it is truncated if it is this long, and this share of the whole, which is all copied.
_SHORTEST_BRANCH, _SMALLEST_BRANCH_SHARE = 32, 1 / 16
_FEWEST_TO_SAVE, _FEWEST_GAINED = 256, 64  # a file holds at least the first, and spares reading the second
_HARMLESS_IDLE = 128  # tokens, where they slow every step
_CHECKPOINTS_SAVED = 3  # a text's last ones


@dataclass(eq=False)
class Slot:
    number: int
    keys: list[int] = field(default_factory=list)
    owner: str = ""
    stops: list[int] = field(default_factory=list)  # the lengths ahead at which a checkpoint is due, in rising order
    folder: Path | None = None  # on disk, of the request that has used it last


@dataclass(eq=False, frozen=True)
class _Swapped:
    keys: list[int]
    owner: str
    snapshot: Snapshot
    folder: Path | None


class PrefixCache:
    def __init__(self, runtime: Runtime, swap_bytes: int = 0, store: PrefixStore | None = None) -> None:
        self._runtime, self._swapping, self._store = runtime, cast(Swapping, runtime), store
        self._swap_bytes = swap_bytes if runtime.facts.swaps else 0
        self._checkpointing = cast(Checkpointing, runtime) if runtime.facts.checkpoint_bytes else None
        self._checkpoints = StateCheckpoints(runtime.facts.checkpoint_bytes, swap_bytes // 2)
        self._slots = [Slot(number) for number in range(runtime.facts.sequences)]
        self._idle = list(self._slots)  # least recently used first
        self._swapped: list[_Swapped] = []  # likewise

    @property
    def has_idle_slot(self) -> bool:
        return bool(self._idle)

    def acquire(
        self,
        keys: Sequence[int],
        owner: str,
        idle_room: int,
        boundaries: Sequence[int] = (),
        folder: Path | None = None,
    ) -> Slot:
        """A slot that holds the longest known start of `keys`, and nothing more. The idle ones may keep `idle_room`."""
        known: list[Slot | _Swapped] = [*self._slots, *self._swapped] if self._checkpointing else []
        fork = max((shared_length(one.keys, keys) for one in known if one.owner == owner), default=0)
        slot = self._take_slot(keys, owner, idle_room, folder)
        slot.folder = folder
        if self._checkpointing:
            slot.stops = self._checkpoints.plan(keys, owner, len(slot.keys), fork, boundaries)
            self.checkpoint_if_due(slot)
        return slot

    def saving(self, new_share: float) -> Iterator[None]:
        """Saves a text at a time, the latest first, if at least that share of it is not on disk yet."""
        texts: list[Slot | _Swapped] = [*self._swapped, *self._idle]
        for known in reversed(texts):
            if self._store and known.folder and len(known.keys) >= _FEWEST_TO_SAVE and is_kept(known.folder):
                self._save(known, self._store, known.folder, max(_FEWEST_GAINED, new_share * len(known.keys)))
                yield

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
        if self._runtime.facts.attends_to_idle and self._swap_bytes:
            positions = min(positions, _HARMLESS_IDLE)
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

    def roll_back(self, slot: Slot, length: int, checkpoint: Snapshot) -> None:
        """If that fails, the slot is left empty."""
        if self._checkpointing and self._checkpointing.roll_back(slot.number, length, checkpoint):
            del slot.keys[length:]
        else:
            self.truncate(slot, 0)

    def _take_slot(self, keys: Sequence[int], owner: str, idle_room: int, folder: Path | None) -> Slot:
        shared = {slot: self._usable(slot, keys) if slot.owner == owner else 0 for slot in self._slots}
        source = max(self._slots, key=lambda slot: (shared[slot], slot in self._idle, -len(slot.keys)))
        swapped = self._worth_restoring(keys, owner, shared[source], idle_room + len(keys))
        at_hand = self._usable(swapped, keys) if swapped else shared[source]
        if swapped := self._from_disk(keys, owner, at_hand, idle_room + len(keys), folder) or swapped:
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
        if not self._needs_checkpoint(slot, length):
            self.truncate(slot, length)
        elif found := self._checkpoints.latest(slot.keys, slot.owner, length):
            self.roll_back(slot, len(found.keys), found.state)
        else:
            self.truncate(slot, 0)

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
        self._swapped.append(_Swapped(list(keys), slot.owner, self._swapping.snapshot(slot.number), slot.folder))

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
        self._swapped = [one for one in self._swapped if one is not swapped]  # or making room could push it out
        self._evict(target := self._spare_slot())
        target.owner, target.folder = swapped.owner, swapped.folder
        self._idle.remove(target)
        self.shrink_idle_to(idle_room + len(keys) - len(swapped.keys))
        if self._swapping.restore(target.number, swapped.snapshot):
            target.keys = list(swapped.keys)
            length = shared_length(swapped.keys, keys)
            if len(swapped.keys) - length >= _SHORTEST_BRANCH:
                self._swap_out(target)
            self._go_back(target, length)
        return target

    def _from_disk(
        self, keys: Sequence[int], owner: str, at_hand: int, room: int, folder: Path | None
    ) -> _Swapped | None:
        if not (self._store and folder and len(keys) - at_hand >= _FEWEST_GAINED):
            return None
        fitting = [one for one in self._store.beside(folder) if one.owner == owner and len(one.keys) <= room]
        usable = {one: self._usable_on_disk(one, keys) for one in fitting}
        for stored in sorted(fitting, key=lambda one: (-usable[one], len(one.keys))):
            is_worthwhile = usable[stored] - at_hand >= max(_FEWEST_GAINED, len(stored.keys) / 16)
            if is_worthwhile and (found := self._store.read(stored, usable[stored])):
                state, checkpoint = found
                if checkpoint is not None:
                    self._checkpoints.add(Checkpoint(stored.keys[: usable[stored]], owner, checkpoint))
                return _Swapped(stored.keys, owner, state, stored.path.parent)
        return None

    def _usable_on_disk(self, stored: Stored, keys: Sequence[int]) -> int:
        length = shared_length(stored.keys, keys)
        if not self._checkpointing or length == len(stored.keys):
            return length
        return max((at for at in stored.checkpoints if at <= length), default=0)

    def _save(self, known: Slot | _Swapped, store: PrefixStore, folder: Path, fewest_new: float) -> None:
        own = [one for one in store.beside(folder) if one.owner == known.owner and one.path.exists()]
        if any(len(known.keys) - self._usable_on_disk(one, known.keys) < fewest_new for one in own):
            return
        along = self._checkpoints.along(known.keys, known.owner)[-_CHECKPOINTS_SAVED:]
        size = self._swapping.snapshot_bytes(known.number) if isinstance(known, Slot) else known.snapshot.nbytes
        if not store.has_room(size + sum(one.nbytes for one in along)):
            return
        state = self._swapping.snapshot(known.number) if isinstance(known, Slot) else known.snapshot
        if store.write(folder, known.keys, known.owner, state, {len(one.keys): one.state for one in along}):
            for old in own:  # the chat's earlier turns
                if old.path.parent == folder and len(old.keys) - shared_length(old.keys, known.keys) < _FEWEST_GAINED:
                    store.remove(old)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Both are lists. Comparing slices is many times faster than a loop."""
    shortest = min(len(first), len(second))
    if first[:shortest] == second[:shortest]:
        return shortest
    end = 8
    while first[:end] == second[:end]:
        end *= 4
    return bisect_left(range(1, end + 1), True, key=lambda length: first[:length] != second[:length])
