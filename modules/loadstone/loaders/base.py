"""What a loader is: a name, its options, and a function from a model to a route."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from loadstone.catalog.entry import ModelEntry
from loadstone.catalog.hardware import Hardware
from loadstone.engine.json_vocabulary import TokenizerFiles
from loadstone.engine.model import Route
from loadstone.engine.runtime import Recipe
from loadstone.errors import LoadError
from loadstone.loaders.options import Option
from loadstone.settings import Options, Settings
from loadstone.tasks import Task


class UnsuitableError(LoadError):
    """Nothing is wrong with the model, but this way of running it is closed. `auto` then takes another."""


@dataclass(frozen=True)
class Job:
    """All that a loader decides from. Planning may prepare files, but leaves the resident model alone."""

    entry: ModelEntry
    loader: str
    options: Options
    tokenizer: TokenizerFiles | None  # None: the one inside a GGUF
    settings: Settings
    hardware: Hardware  # as it will be once the resident model has gone
    unavailable: Mapping[str, str]  # runtime -> why it cannot be used now
    files_in_use: frozenset[Path]
    task: Task

    @property
    def device(self) -> str:
        return "cpu" if self.settings.force_cpu else str(self.options.get("device", "auto"))

    @property
    def threads(self) -> int:
        return int(self.options.get("threads", self.hardware.cores))

    def require(self, runtime: str) -> None:
        if runtime in self.unavailable:
            raise UnsuitableError(self.unavailable[runtime])

    def route(self, runtime: str, summary: str, recipe: Recipe, notes: list[str]) -> Route:
        entry = self.entry
        return Route(
            entry.name, self.loader, self.options, runtime, summary, recipe, tuple(notes),
            entry.sampling_defaults, entry.end_tokens, self.hardware.gpus,
        )  # fmt: skip


@dataclass(frozen=True)
class Loader:
    name: str
    description: str
    options: tuple[Option, ...]
    plan: Callable[[Job], Route]
    runtime: str | None = None  # the runtime that it cannot do without
    opens_gguf: bool = False
