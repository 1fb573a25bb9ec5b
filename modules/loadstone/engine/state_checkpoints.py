"""State checkpoints: copies, in RAM, of what a model cannot truncate, taken where a later prompt is likely to branch.

A recurrent state holds only the present, and a sliding window drops what it has passed. A checkpoint holds just those
parts. It serves any sequence that begins with its keys, since that still has the keys and values of the other layers.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from loadstone.engine.runtime import Snapshot

# One chat's worth, which the memory plan sets aside. More are kept where the prefix cache has RAM to spare.
RESERVED_CHECKPOINTS = 4
_MOST_CHECKPOINTS = 256

# Each costs a step and a copy, which is more than reading a few tokens again.
_SMALLEST_GAP, _SMALLEST_GAP_TO_FORK = 8, 32
# A prompt's last tokens open the reply, and the next turn's prompt may spell or split them differently.
_HELD_BACK = 6
_EDITED_TAIL = 512  # tokens. A long message is most often changed near its end
_SHORTEST_INTERVAL, _MOST_INTERVALS = 2048, 8


@dataclass(frozen=True, eq=False)
class Checkpoint:
    keys: list[int]
    owner: str
    state: Snapshot

    @property
    def nbytes(self) -> int:
        return self.state.nbytes + 8 * len(self.keys)


class StateCheckpoints:
    """Keeps the most recently used. Those beyond the reserved ones may take `spare_bytes`."""

    def __init__(self, largest_bytes: int, spare_bytes: int) -> None:
        self._reserved_bytes, self._spare_bytes = RESERVED_CHECKPOINTS * largest_bytes, spare_bytes
        self._has_room_for_intervals = spare_bytes >= _MOST_INTERVALS * largest_bytes
        self._kept: list[Checkpoint] = []  # least recently used first

    @property
    def spare_bytes_used(self) -> int:
        return max(0, sum(one.nbytes for one in self._kept) - self._reserved_bytes)

    def latest(self, keys: Sequence[int], owner: str, length: int) -> Checkpoint | None:
        """The one that is furthest into the first `length` of `keys`."""
        own = (one for one in self._kept if one.owner == owner and len(one.keys) <= length)
        return next((one for one in sorted(own, key=lambda one: -len(one.keys)) if _begins(keys, one.keys)), None)

    def along(self, keys: Sequence[int], owner: str) -> list[Checkpoint]:
        """The shortest first."""
        own = (one for one in self._kept if one.owner == owner and _begins(keys, one.keys))
        return sorted(own, key=lambda one: len(one.keys))

    def reach(self, keys: Sequence[int], owner: str, length: int) -> int:
        return len(found.keys) if (found := self.latest(keys, owner, length)) else 0

    def plan(self, keys: Sequence[int], owner: str, cached: int, fork: int, boundaries: Sequence[int]) -> list[int]:
        """The lengths at which to take one, in rising order, while a prompt is read from `cached` on.

        `fork` is where it leaves the nearest text that was read before: a third text may well do the same.
        """
        for length in (*boundaries, cached):  # the system prompt's stays for as long as its chat goes on
            if found := self.latest(keys, owner, length):
                self._kept.remove(found)
                self._kept.append(found)
        end = len(keys) + 1  # the last token is never cached
        wanted = [*boundaries, end - _HELD_BACK]
        if (tail := end - min(end // 4, _EDITED_TAIL)) >= max(boundaries, default=0) + _SMALLEST_GAP:
            wanted.append(tail)
        if fork >= max((at for at in (cached, *wanted) if at <= fork), default=0) + _SMALLEST_GAP_TO_FORK:
            wanted.append(fork)
        if self._has_room_for_intervals:
            interval = max(_SHORTEST_INTERVAL, 1 << (end // _MOST_INTERVALS).bit_length())
            wanted += range(interval, end, interval)
        return _spaced(sorted(at for at in wanted if cached <= at < end), self.reach(keys, owner, cached))

    def add(self, checkpoint: Checkpoint) -> None:
        self._kept.append(checkpoint)
        while len(self._kept) > _MOST_CHECKPOINTS or (
            len(self._kept) > RESERVED_CHECKPOINTS and self.spare_bytes_used > self._spare_bytes
        ):
            del self._kept[0]

    def discard(self, keys: Sequence[int], owner: str) -> None:
        """All that lie along `keys`."""
        self._kept = [one for one in self._kept if not (one.owner == owner and _begins(keys, one.keys))]

    def clear(self) -> None:
        self._kept.clear()


def _begins(keys: Sequence[int], start: list[int]) -> bool:
    # The last key alone rules most of them out.
    return len(start) <= len(keys) and keys[len(start) - 1] == start[-1] and keys[: len(start)] == start


def _spaced(lengths: Iterable[int], previous: int) -> list[int]:
    kept = []
    for length in lengths:
        if length >= previous + _SMALLEST_GAP:
            kept.append(previous := length)
    return kept
