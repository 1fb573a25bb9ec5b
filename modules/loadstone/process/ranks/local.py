"""Ranks in processes that this one starts."""

from collections.abc import Mapping, Sequence
from functools import partial

from loadstone.errors import LoadstoneError
from loadstone.models.model import OnFailure
from loadstone.process.parent import Child
from loadstone.runtimes.configs import TorchRecipe


class LocalRanks:
    def __init__(self, recipes: Sequence[TorchRecipe], environment: Mapping[str, str], on_failure: OnFailure) -> None:
        self._closed = False
        self._children = [
            Child(recipe.follow, f"rank {recipe.zero.rank}", environment=environment)
            for recipe in recipes
            if recipe.zero
        ]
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
