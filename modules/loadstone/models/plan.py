"""A load plan: how a model is to be run, and what has to be made first."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from loadstone.engine.runtime import Adapter
from loadstone.engine.worker import Tuning
from loadstone.formats.sentence_transformers import Recipe
from loadstone.hardware import Gpu
from loadstone.models.catalog.entry import ModelTask, Served
from loadstone.models.catalog.modelfile import Modelfile
from loadstone.process.ranks.group import StartRanks
from loadstone.runtimes.configs import RuntimeConfig
from loadstone.runtimes.placement import MemoryPlan
from loadstone.settings import Options
from loadstone.tasks import Report


@dataclass(frozen=True)
class Conversion:
    """A file in the cache of converted weights, and how to make it if it is not there."""

    path: Path
    size: int
    write: Callable[[Path, Report], None]
    backend: str  # that which cannot be used without it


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
    conversions: tuple[Conversion, ...] = ()
    # The last step of preparing it, for what cannot be planned: asking a server, or gathering ranks.
    finish: Callable[["LoadPlan"], "LoadPlan"] | None = None
    chat_template: str | None = None  # in the place of the model's own
    modelfile: Modelfile = field(default_factory=Modelfile)
    is_variant: bool = False  # on another loader than the one in force, for a comparison. It answers nobody else
    recipe: Recipe | None = None  # of an embedding or rerank model

    @property
    def task(self) -> ModelTask:
        return self.recipe.task if self.recipe else "generate"

    @property
    def key(self) -> str:
        """Tells loaded models apart."""
        return variant_key(self.model_name, self.loader) if self.is_variant else self.model_name

    def finished(self) -> "LoadPlan":
        return self.finish(replace(self, finish=None)) if self.finish else self


def variant_key(model_name: str, loader: str) -> str:
    return f"{model_name}\0{loader}"
