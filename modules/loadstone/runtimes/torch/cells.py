"""Which cells of a shared cache hold each sequence's positions. A copy shares its source's cells."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Indexes = NDArray[np.int64]
NOWHERE = 2**30  # the position of a cell that a sequence does not use


class Cells:
    def __init__(self, count: int) -> None:
        self._users = np.zeros(count, np.int16)
        self._of: dict[int, Indexes] = {}

    def of(self, sequence: int) -> Indexes:
        """In the order of its positions."""
        return self._of.get(sequence, np.empty(0, np.int64))

    @property
    def free(self) -> Indexes:
        return np.flatnonzero(self._users == 0)

    def extend(self, sequence: int, count: int) -> Indexes:
        """Right behind its last cell if there is room, since cells that lie together are read with no copy."""
        own = self.of(sequence)
        start = int(own[-1]) + 1 if len(own) else len(self._users)
        behind = self._users[start : start + count]
        new = np.arange(start, start + count) if len(behind) == count and not behind.any() else self.free[:count]
        assert len(new) == count, "the scheduler keeps all sequences within the context"
        self._users[new] = 1
        self._of[sequence] = np.concatenate([own, new])
        return new

    def truncate(self, sequence: int, length: int) -> None:
        own = self.of(sequence)
        self._users[own[length:]] -= 1
        self._of[sequence] = own[:length]

    def copy(self, source: int, target: int) -> None:
        self._of[target] = own = self.of(source)
        self._users[own] += 1

    def is_in_one_piece(self, sequence: int) -> bool:
        own = self.of(sequence)
        return bool(own.max() - own.min() < len(own))

    def gather(self, sequence: int) -> tuple[Indexes, Indexes]:
        """Puts it at the start and all others at the end, so that it can grow. Returns what moves, and where."""
        own, count = self.of(sequence), len(self._users)
        others = np.setdiff1d(np.flatnonzero(self._users), own)
        old, new = np.concatenate([own, others]), np.r_[: len(own), count - len(others) : count]
        places, users = np.zeros(count, np.int64), np.zeros_like(self._users)
        places[old], users[new] = new, self._users[old]
        self._users, self._of = users, {number: places[cells] for number, cells in self._of.items()}
        return old[old != new], new[old != new]

    def used_by(self, sequences: Sequence[int]) -> Indexes:
        """In rising order."""
        used = np.zeros(len(self._users), bool)
        for sequence in sequences:
            used[self.of(sequence)] = True
        return np.flatnonzero(used)

    def positions(self, sequence: int) -> NDArray[np.int32]:
        """Of every cell."""
        own, positions = self.of(sequence), np.full(len(self._users), NOWHERE, np.int32)
        positions[own] = np.arange(len(own))
        return positions
