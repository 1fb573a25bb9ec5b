"""Remembers what each of the runtime's sequences holds, so that a prompt's known start is not read again."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from loadstone.engine.rewinding import Rewinding
from loadstone.engine.runtime import Runtime


@dataclass(eq=False)
class Slot:
    number: int
    keys: list[int] = field(default_factory=list)


class PrefixCache:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._slots = [Slot(number) for number in range(runtime.facts.sequences)]
        self._idle = list(self._slots)  # least recently used first

    @property
    def has_idle_slot(self) -> bool:
        return bool(self._idle)

    def acquire(self, keys: Sequence[int]) -> Slot:
        """An idle slot that holds the longest known start of `keys`, and nothing more."""
        shared = {slot: self._usable(slot, _shared_length(slot.keys, keys)) for slot in self._slots}
        source = max(self._slots, key=lambda slot: (shared[slot], slot in self._idle, -len(slot.keys)))
        # A slot that goes on to say much else belongs to another chat, which may come back: work on a copy.
        same_chat = source in self._idle and 2 * shared[source] >= len(source.keys)
        target = source if same_chat else next((slot for slot in self._idle if not slot.keys), self._idle[0])
        if target is not source:
            self._cut(target, 0)
            if shared[source]:
                self._runtime.copy(source.number, target.number)
                target.keys = list(source.keys)
        self._cut(target, shared[source])
        self._idle.remove(target)
        return target

    def release(self, slot: Slot) -> None:
        self._idle.append(slot)

    def shrink_idle_to(self, positions: int) -> None:
        for slot in self._idle:
            if sum(len(idle.keys) for idle in self._idle) <= positions:
                return
            self._cut(slot, 0)

    def _usable(self, slot: Slot, length: int) -> int:
        runtime = self._runtime
        return (
            runtime.reach(slot.number, length) if length < len(slot.keys) and isinstance(runtime, Rewinding) else length
        )

    def _cut(self, slot: Slot, length: int) -> None:
        if length < len(slot.keys):
            del slot.keys[self._runtime.cut(slot.number, length) :]


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
