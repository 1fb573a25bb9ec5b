"""One model on disk, as its headers describe it."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from loadstone.formats.blocks import find_blocks
from loadstone.formats.checkpoint import Checkpoint
from loadstone.models.catalog.layer_cache import LayerCache
from loadstone.models.catalog.modelfile import Modelfile
from loadstone.runtimes.configs import RopeScaling
from loadstone.settings import App, Remote

Format = Literal["safetensors", "pytorch", "gguf", "ggml", "rwkv", "flexgen", "remote"]
ModelTask = Literal["generate", "embed", "rerank"]
Rope = Literal["plain", "scaled", "unscalable"] | None  # rotary position embeddings. Users may scale plain ones
NEEDS_BASE = (
    "These weights have no config.json, so they need a base model. Set base_model (or --base-model) to the folder or "
    "repository that they were made from."
)


@dataclass(frozen=True)
class Shape:
    hidden_size: int = 0
    inner: int = 0  # of the feed-forward part
    vocab_size: int = 0


@dataclass(frozen=True)
class Served:
    """A model on another server."""

    remote: Remote
    id: str
    owner: str  # tells what kind of server it is


@dataclass(frozen=True)
class ModelEntry:
    name: str
    path: Path  # the folder, or a GGUF's first part
    format: Format
    files: tuple[Path, ...] = ()  # the weights that are there
    size: int = 0
    architecture: str | None = None
    parameters: int | None = None
    context_length: int | None = None
    precision: str | None = None
    chosen: tuple[str, ...] = ()  # the names in the folder that stand for its weights
    checkpoint: Checkpoint | None = field(default=None, repr=False)
    needs_base: bool = False
    base: Path | None = None  # the folder that lends it a config
    layers: int = 0
    cache: tuple[LayerCache, ...] = field(default=(), repr=False)
    converted_cache: tuple[LayerCache, ...] = field(default=(), repr=False)  # a folder's, as llama.cpp will keep it
    text_type: str = ""  # a folder's model_type or, if it also sees, that of its language model
    experts_used: float = 1  # the share of a layer's experts that a token needs. 1 if it has none
    rope: Rope = None
    rope_scaling: RopeScaling | None = None  # the user's, which context_length then includes
    shape: Shape = Shape()
    gguf_sizes: Mapping[str, int] = field(default_factory=dict, repr=False)  # each tensor's bytes
    served: Served | None = None
    task: ModelTask = "generate"
    sees: bool = False  # it takes pictures
    projector: Path | None = None  # a GGUF's mmproj file, with which it sees
    has_tokenizer: bool = False
    sampling_defaults: Mapping[str, float] = field(default_factory=dict)
    end_tokens: frozenset[int] = frozenset()
    problem: str | None = None  # why it cannot be loaded, and the cure
    incomplete: bool = False
    repository: str | None = None  # where a download can resume from
    store: App | None = None  # the other app in whose folder it lies. Nothing there is ours to write or delete
    modelfile: Modelfile = field(default=Modelfile(), repr=False)

    @property
    def is_local_and_usable(self) -> bool:
        """As a language model: to train for, to quantize or to measure."""
        return self.format != "remote" and self.task == "generate" and not self.problem

    @property
    def kind(self) -> str:
        """What decides which loaders open it: gguf, rwkv, remote, float, or a quantization method."""
        if self.format in ("gguf", "ggml", "rwkv", "remote"):
            return "gguf" if self.format == "ggml" else self.format
        return (self.checkpoint and self.checkpoint.method) or "float"


def shape_of(shapes: Mapping[str, tuple[int, ...]], width: int) -> Shape:
    """From the tensors, as configs have many names for these."""
    inside = {name for names in find_blocks({n: math.prod(s) for n, s in shapes.items()}).values() for name in names}
    longest = [
        max((max(shape) for name, shape in shapes.items() if shape[1:] and (name in inside) == wanted), default=0)
        for wanted in (True, False)
    ]
    return Shape(width, *longest)


def commonest(weighted: Iterable[tuple[str, int]]) -> str | None:
    totals: Counter[str] = Counter()
    for kind, weight in weighted:
        totals[kind] += weight
    return totals.most_common(1)[0][0] if totals else None


def first_count(values: Mapping[str, Any], *keys: str) -> int:
    """The first of these keys that holds a positive whole number (or one for each layer), else 0."""
    for key in keys:
        value = values.get(key)
        if isinstance(value, list):
            value = max((item for item in value if isinstance(item, int)), default=0)
        if isinstance(value, str | float) and (digits := str(value).removesuffix(".0")).isdecimal():
            value = int(digits[:30])
        if isinstance(value, int) and value > 0:
            return value
    return 0


def share_used(used: int, experts: int) -> float:
    return used / experts if 0 < used < experts else 1


def numbers_in(values: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, float]:
    """The numeric values under the keys of `names`, renamed."""
    return {new: round(values[old], 6) for old, new in names.items() if isinstance(values.get(old), int | float)}
