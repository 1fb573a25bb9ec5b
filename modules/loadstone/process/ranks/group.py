"""What a model's worker needs of its other ranks, wherever they run."""

from collections.abc import Callable, Sequence
from typing import Protocol

from loadstone.errors import LoadstoneError


class RankGroup(Protocol):
    """The ranks that run a model together with its worker."""

    @property
    def pids(self) -> Sequence[int]:
        """Of those that are this process's children."""

    def close(self) -> None: ...


OnFailure = Callable[[LoadstoneError], None]
StartRanks = Callable[[OnFailure], RankGroup]
