"""How much memory a model takes on each runtime. The constants are fitted to benchmarks/memory_estimates.py."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from loadstone.engine.runtime import CPU_STEP, GPU_STEP
from loadstone.formats.blocks import find_blocks
from loadstone.formats.checkpoint import Checkpoint
from loadstone.models.catalog.entry import ModelEntry
from loadstone.units import MIB

# An idle worker, with its libraries.
GGML_PROGRAM, TORCH_PROGRAM, DEEPSPEED_PROGRAM = 100 * MIB, 750 * MIB, 800 * MIB
_CACHE_BYTES = {"f16": 2, "q8_0": 34 / 32, "q4_0": 18 / 32}  # a value
_EXPERT = re.compile(r"(?<=\.experts)\.\d+\..*")
_INPUT_TABLE = re.compile(r"(token_embd|embed_tokens|wte|embed_in|word_embeddings|emb|embeddings)\.weight$")


@dataclass(frozen=True)
class Weights:
    """In bytes."""

    tensors: tuple[tuple[int, ...], ...]  # of each block
    outer: int  # all else: embeddings, head and last norm
    table: int  # of that, the input embeddings
    largest: int

    @cached_property
    def blocks(self) -> tuple[int, ...]:
        return tuple(map(sum, self.tensors))

    @property
    def tied(self) -> bool:
        """Whether the embeddings serve as the head too."""
        return self.outer - self.table < self.table // 2

    @property
    def total(self) -> int:
        return self.outer + sum(self.blocks)


@dataclass(frozen=True)
class Footprint:
    weights: Weights
    cache_per_token: int
    working: Callable[[int, bool], int]  # for a context length, on a GPU or not
    loading: int = 0  # RAM that is needed only while it loads

    def cache(self, context: int) -> int:
        return self.cache_per_token * context

    def block_cache(self, context: int) -> int:
        return self.cache(context) // max(1, len(self.weights.blocks))


def weights_of(sizes: Mapping[str, int]) -> Weights:
    fused: Counter[str] = Counter()
    for name, size in sizes.items():  # transformers joins a block's experts
        fused[_EXPERT.sub("", name)] += size
    tensors = tuple(tuple(fused[name] for name in names) for names in find_blocks(fused).values())
    table = max((size for name, size in fused.items() if _INPUT_TABLE.search(name)), default=0)
    return Weights(tensors, sum(fused.values()) - sum(map(sum, tensors)), table, max(fused.values(), default=0))


def shapes_of(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    """Of every weight as a float, once each."""
    shapes = {name: info.shape for name, info in checkpoint.plain.items()}
    if checkpoint.config.get("tie_word_embeddings") and any(map(_INPUT_TABLE.search, shapes)):
        shapes.pop("lm_head.weight", None)
    return shapes | {name: (layer.outputs, layer.inputs) for name, layer in checkpoint.packed.items()}


def has_experts(checkpoint: Checkpoint) -> bool:
    return any(map(_EXPERT.search, checkpoint.tensors))


def torch_footprint(
    entry: ModelEntry, weights: Weights, value_bytes: int, extra: int = 0, loading: int = 0
) -> Footprint:
    """`extra` is what a quantized layer unpacks to compute."""
    shape = entry.shape

    def working(context: int, on_gpu: bool) -> int:
        step = min(context, GPU_STEP if on_gpu else CPU_STEP)
        activations = step * (3 * shape.inner + 8 * shape.hidden_size) * (value_bytes if on_gpu else 4)
        # One layer's cache is copied as it grows, and repeated for each query head. Then there is the mask.
        attention = context * (entry.cache_values_per_token // max(1, entry.layers) + 2 * shape.hidden_size + step)
        return activations + attention * value_bytes + 8 * 4 * shape.vocab_size + extra + (64 if on_gpu else 24) * MIB

    return Footprint(weights, entry.cache_values_per_token * value_bytes, working, loading)


def ggml_footprint(entry: ModelEntry, weights: Weights, flash: str = "auto", cache_type: str = "f16") -> Footprint:
    shape = entry.shape

    def working(context: int, on_gpu: bool) -> int:
        step = min(context, GPU_STEP if on_gpu else CPU_STEP)
        # Room for a whole step's logits is set aside. In RAM it costs nothing until it is used.
        values = max(
            3 * shape.inner + 4 * shape.hidden_size + context, shape.vocab_size + shape.hidden_size if on_gpu else 0
        )
        scores = context * shape.hidden_size // 64 if flash == "off" else 0  # for every head, which is seldom narrower
        return 4 * step * (values + scores) + 8 * 4 * shape.vocab_size + 8 * MIB

    # Without flash attention only the keys can be quantized.
    pair = _CACHE_BYTES[cache_type] + _CACHE_BYTES["f16" if flash == "off" else cache_type]
    return Footprint(weights, int(entry.cache_values_per_token * pair / 2), working)
