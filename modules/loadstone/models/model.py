"""A loaded model, as the web process sees it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from loadstone.engine.request import SAMPLING_RANGES, Event, Request, Sampling
from loadstone.engine.runtime import Adapter, Recipe, RuntimeFacts
from loadstone.engine.tokenizers.base import VocabularyFacts
from loadstone.engine.worker import Tuning
from loadstone.errors import LoadstoneError, OutOfMemoryError
from loadstone.hardware import Gpu
from loadstone.models.catalog.entry import Served
from loadstone.runtimes.placement import MemoryPlan
from loadstone.settings import Options


class Crew(Protocol):
    """The ranks that run a model together with its worker."""

    @property
    def pids(self) -> Sequence[int]:
        """Of those that are this process's children."""

    def close(self) -> None: ...


OnFailure = Callable[[LoadstoneError], None]
StartCrew = Callable[[OnFailure], Crew]


@dataclass(frozen=True)
class RemoteRecipe:
    served: Served
    context_length: int
    patience: int  # seconds of silence


@dataclass(frozen=True)
class Route:
    """How a model is run, and why that way. It is enough to start the model again."""

    model_name: str
    loader: str
    options: Options
    runtime: str
    summary: str
    recipe: Recipe | RemoteRecipe
    notes: tuple[str, ...] = ()
    sampling_defaults: Mapping[str, float] = field(default_factory=dict)
    end_tokens: frozenset[int] = frozenset()
    gpus_before: tuple[Gpu, ...] = ()
    reason: str = ""  # why `auto` chose it
    adapter: Adapter | None = None
    environment: Mapping[str, str] = field(default_factory=dict)  # the worker's, under any that the user has set
    memory: MemoryPlan = field(default_factory=MemoryPlan)
    scratch: Path | None = None  # for offload files. It exists while the worker does
    crew: StartCrew | None = None
    chat_sampling: Mapping[str, float] = field(default_factory=dict)  # where the usual one cannot be had
    second_try: bool = False  # after memory ran out
    stamp: str = ""  # of the model's files
    from_spare: bool = True  # if it needs PyTorch
    tuning: Tuning = field(default_factory=Tuning)
    is_variant: bool = False  # on another loader than the one in force, for a comparison. It answers nobody else

    @property
    def key(self) -> str:
        """Tells loaded models apart."""
        return variant_key(self.model_name, self.loader) if self.is_variant else self.model_name


def variant_key(model_name: str, loader: str) -> str:
    return f"{model_name}\0{loader}"


class Model(ABC):
    """Any thread may call any method."""

    route: Route
    runtime: RuntimeFacts
    vocabulary: VocabularyFacts
    pid: int | None = None
    failure: LoadstoneError | None = None  # set once it can answer no more
    exhaustion: OutOfMemoryError | None = None  # if that is why
    asleep: bool = False  # or if it was idle for too long, or has made room for a while

    @property
    def pids(self) -> list[int]:
        """Of its live processes on this machine."""
        return []

    @property
    def name(self) -> str:
        return self.route.model_name

    @property
    def key(self) -> str:
        return self.route.key

    @property
    def notes(self) -> tuple[str, ...]:
        adapter = self.route.adapter
        adapted = (f"The LoRA {adapter.name} is applied, at scale {adapter.scale:g}.",) if adapter else ()
        return self.route.notes + self.runtime.notes + adapted

    def sampling(self, **chosen: Any) -> Sampling:
        """The model's own defaults, under whatever the user chose."""
        values: dict[str, Any] = {
            name: min(max(value, SAMPLING_RANGES[name][0]), SAMPLING_RANGES[name][1])
            for name, value in self.route.sampling_defaults.items()
        }
        return Sampling.of(values | {name: value for name, value in chosen.items() if value is not None})

    @property
    def most_counted(self) -> int:
        """A prompt with more tokens than this is so far past the context that the rest is not read."""
        return 2 * self.runtime.context_length + 16384

    @abstractmethod
    def encode(self, text: str, most: int | None = None) -> tuple[int, ...]:
        """With `most`, it may stop once it has more tokens than that."""

    @abstractmethod
    def adapt(self, route: Route) -> None:
        """Take on a route that differs from this one in its adapter alone."""

    @abstractmethod
    def responds(self, timeout: float) -> bool: ...

    @abstractmethod
    def check(self, request: Request) -> None:
        """Raises if it cannot be run."""

    @abstractmethod
    def generate(self, request: Request, listener: Callable[[Event], None]) -> Callable[[], None]:
        """Start a reply, and return the function that cancels it. `listener` must not block."""

    @abstractmethod
    def close(self, reason: LoadstoneError) -> None:
        """Returns when its memory is back. Replies in progress fail with `reason`."""
