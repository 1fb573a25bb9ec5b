"""Ranks in processes that this one starts."""

from collections.abc import Callable, Mapping
from functools import partial

from loadstone.errors import LoadstoneError
from loadstone.process.child import Parent
from loadstone.process.parent import Child
from loadstone.process.ranks.group import OnFailure


class LocalRanks:
    def __init__(
        self, work: Mapping[int, Callable[[Parent], None]], environment: Mapping[str, str], on_failure: OnFailure
    ) -> None:
        """`work` is what each rank runs, by its number."""
        self._closed = False
        self._children = [Child(run, f"rank {rank}", environment=environment) for rank, run in work.items()]
        self.pids = [child.pid for child in self._children]
        for child in self._children:
            child.route_to(partial(self._hear, on_failure))

    def close(self) -> None:
        self._closed = True
        for child in self._children:
            child.close()

    def _hear(self, on_failure: OnFailure, message: object) -> None:
        if isinstance(message, LoadstoneError) and not self._closed:
            on_failure(message)
