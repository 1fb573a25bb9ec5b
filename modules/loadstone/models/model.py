"""A loaded model, as the web process sees it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loadstone.engine.events import Event
from loadstone.engine.request import Request
from loadstone.engine.runtime import Adapter, RuntimeFacts
from loadstone.engine.sampling import SAMPLING_RANGES, Sampling
from loadstone.engine.tokenizers.base import TokenizerInfo
from loadstone.engine.worker import Tuning
from loadstone.errors import LoadstoneError, OutOfMemoryError
from loadstone.hardware import Gpu
from loadstone.models.catalog.entry import Served
from loadstone.process.ranks.group import StartRanks
from loadstone.runtimes.configs import RuntimeConfig
from loadstone.runtimes.placement import MemoryPlan
from loadstone.settings import Options


@dataclass(frozen=True)
class RemoteConfig:
    served: Served
    context_length: int
    patience: int  # seconds of silence


@dataclass(frozen=True)
class LoadPlan:
    """How a model is run, and why that way. It is enough to start the model again."""

    model_name: str
    loader: str
    options: Options
    runtime: str
    summary: str
    runtime_config: RuntimeConfig | RemoteConfig
    notes: tuple[str, ...] = ()
    sampling_defaults: Mapping[str, float] = field(default_factory=dict)
    end_tokens: frozenset[int] = frozenset()
    gpus_before: tuple[Gpu, ...] = ()
    reason: str = ""  # why `auto` chose it
    adapter: Adapter | None = None
    environment: Mapping[str, str] = field(default_factory=dict)  # the worker's, under any that the user has set
    memory: MemoryPlan = field(default_factory=MemoryPlan)
    scratch: Path | None = None  # for offload files. It exists while the worker does
    rank_group: StartRanks | None = None
    chat_sampling: Mapping[str, float] = field(default_factory=dict)  # where the usual one cannot be had
    second_try: bool = False  # after memory ran out
    fingerprint: str = ""  # of the model's files
    from_warm_worker: bool = True  # if it needs PyTorch
    tuning: Tuning = field(default_factory=Tuning)
    draft: RuntimeConfig | None = None  # of the draft model
    is_variant: bool = False  # on another loader than the one in force, for a comparison. It answers nobody else

    @property
    def key(self) -> str:
        """Tells loaded models apart."""
        return variant_key(self.model_name, self.loader) if self.is_variant else self.model_name


def variant_key(model_name: str, loader: str) -> str:
    return f"{model_name}\0{loader}"


class Model(ABC):
    """Any thread may call any method."""

    load_plan: LoadPlan
    runtime: RuntimeFacts
    tokenizer: TokenizerInfo
    pid: int | None = None
    failure: LoadstoneError | None = None  # set once it can answer no more
    oom: OutOfMemoryError | None = None  # if that is why
    asleep: bool = False  # or if it was idle for too long, or has made room for a while

    @property
    def pids(self) -> list[int]:
        """Of its live processes on this machine."""
        return []

    @property
    def name(self) -> str:
        return self.load_plan.model_name

    @property
    def key(self) -> str:
        return self.load_plan.key

    @property
    def notes(self) -> tuple[str, ...]:
        adapter = self.load_plan.adapter
        adapted = (f"The LoRA {adapter.name} is applied, at scale {adapter.scale:g}.",) if adapter else ()
        return self.load_plan.notes + self.runtime.notes + adapted

    def sampling(self, **chosen: Any) -> Sampling:
        """The model's own defaults, under whatever the user chose."""
        values: dict[str, Any] = {
            name: min(max(value, SAMPLING_RANGES[name][0]), SAMPLING_RANGES[name][1])
            for name, value in self.load_plan.sampling_defaults.items()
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
    def adapt(self, load_plan: LoadPlan) -> None:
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
