"""What a loader is: a name, its options, and a function from a model to a load plan."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from loadstone.engine.tokenizers.huggingface import TokenizerFiles
from loadstone.errors import LoadError
from loadstone.formats.checkpoint import Checkpoint
from loadstone.hardware import Hardware
from loadstone.models.catalog.entry import ModelEntry
from loadstone.models.plan import LoadPlan, RemoteConfig
from loadstone.options import Option
from loadstone.process.ranks.cluster import Cluster
from loadstone.runtimes.configs import RuntimeConfig
from loadstone.runtimes.placement import MemoryPlan, Place
from loadstone.settings import Options, Settings
from loadstone.tasks import Task

PACKED = ("gptq", "awq", "compressed-tensors")
SCALED = ("fp8", "mxfp4")


class UnsuitableError(LoadError):
    """Nothing is wrong with the model, but this way of running it is closed. `auto` then takes another."""


@dataclass(frozen=True)
class LoadContext:
    """All that a loader decides from. Planning only reads, though in a load `require` waits for an install."""

    entry: ModelEntry
    loader: str
    options: Options
    tokenizer: TokenizerFiles | None  # None: a GGUF's own, or RWKV's World tokenizer
    settings: Settings
    hardware: Hardware  # as it will be once the resident model has gone
    unavailable: Mapping[str, str]  # backend -> why it cannot be used now
    files_in_use: frozenset[Path]
    task: Task
    ggml_reaches_gpu: bool = False
    pending: frozenset[str] = frozenset()  # backends that are not installed yet, but can be waited for
    provide: Callable[[str], str | None] = lambda _: None  # waits for a backend, and says why if it has not come
    cluster: Cluster | None = None  # the ranks that a launcher has started
    draft: "LoadContext | None" = None  # of the draft model
    chat_template: str | None = None  # the text of one that takes the place of the model's own
    strict: bool = False  # a plan that is short of room is refused, not run with a warning
    tighter: Mapping[Place, int] = field(default_factory=dict)  # caps for a second try, after memory ran out

    @property
    def gpu_layers(self) -> int | None:
        return int(self.options["gpu_layers"]) if "gpu_layers" in self.options else None

    @property
    def offload_home(self) -> Path:
        return self.settings.offload_home(self.loader)

    @property
    def device(self) -> str:
        return "cpu" if self.settings.force_cpu else str(self.options.get("device", "auto"))

    @property
    def threads(self) -> int:
        return int(self.options.get("threads", self.hardware.cores))

    @property
    def checkpoint(self) -> Checkpoint:
        assert self.entry.checkpoint is not None
        return self.entry.checkpoint

    def for_text(self) -> "LoadContext":
        """For a job that shows the model no picture."""
        return replace(self, entry=replace(self.entry, sees=False))

    def without(self, backend: str, why: str) -> "LoadContext":
        return replace(self, unavailable={**self.unavailable, backend: why})

    def require(self, *backends: str) -> None:
        for backend in backends:
            if why := self.unavailable.get(backend) or self.provide(backend):
                raise UnsuitableError(why)

    def make_plan(
        self,
        runtime: str,
        summary: str,
        runtime_config: RuntimeConfig | RemoteConfig,
        notes: list[str],
        memory: MemoryPlan,
    ) -> LoadPlan:
        entry = self.entry
        notes = [*notes, *self._unheeded_hints(), *entry.modelfile.notes]
        return LoadPlan(
            entry.name, self.loader, self.options, runtime, summary, runtime_config, tuple(notes),
            entry.sampling_defaults, entry.end_tokens, self.hardware.gpus, memory=memory, modelfile=entry.modelfile,
        )  # fmt: skip

    def _unheeded_hints(self) -> list[str]:
        layers = self.entry.checkpoint.packed.values() if self.entry.checkpoint else ()
        found: dict[str, set[object]] = {
            "wbits": {layer.bits for layer in layers},
            "groupsize": {-1, *(layer.group_size or self.options.get("groupsize") for layer in layers)},
        }
        return [
            f"{name} is {self.options[name]}, but the tensors say otherwise, and they decide."
            for name, values in found.items()
            if name in self.options and self.options[name] not in values
        ]


@dataclass(frozen=True)
class Loader:
    name: str
    description: str
    options: tuple[Option, ...]
    plan: Callable[[LoadContext], LoadPlan]
    opens: Callable[[ModelEntry], bool]
    needs: tuple[str, ...] = ()  # the backends that it cannot do without
    on_failure: Callable[[LoadError], None] = lambda _: None


def opening(*kinds: str) -> Callable[[ModelEntry], bool]:
    return lambda entry: entry.kind in kinds
