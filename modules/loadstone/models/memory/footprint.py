"""How much memory a model takes on each runtime. The constants are fitted to benchmarks/memory_estimates.py."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

from loadstone.engine.runtime import CPU_STEP, GPU_STEP
from loadstone.formats.blocks import find_blocks
from loadstone.formats.checkpoint import Checkpoint
from loadstone.formats.text_part import WRAPPER_TYPES, is_beside_text
from loadstone.models.catalog.entry import ModelEntry, Shape
from loadstone.models.memory.cache import GgmlCache, checkpoint_bytes, torch_cache
from loadstone.runtimes.configs import GGML_OUTPUTS, POOLED_TYPES
from loadstone.runtimes.placement import GGUF_EXPERTS
from loadstone.units import MIB

# An idle worker, with its libraries.
GGML_PROGRAM, TORCH_PROGRAM, DEEPSPEED_PROGRAM = 100 * MIB, 750 * MIB, 800 * MIB
_EXPERT = re.compile(r"(?<=\.experts)\.\d+\..*")
_INPUT_TABLE = re.compile(r"(token_embd|embed_tokens|wte|embed_in|word_embeddings|emb|embeddings)\.weight$")
_PER_LAYER_TABLE = re.compile(r"(per_layer_token_embd|embed_tokens_per_layer)\.weight$")


@dataclass(frozen=True)
class Weights:
    """In bytes."""

    tensors: tuple[tuple[int, ...], ...]  # of each block
    outer: int  # all else: embeddings, head and last norm
    table: int  # of that, the input embeddings
    largest: int
    per_layer_table: int = 0  # of `outer`, embeddings that each layer looks up
    experts: tuple[tuple[int, ...], ...] = ()  # of `tensors`, a GGUF's routed experts

    @cached_property
    def blocks(self) -> tuple[int, ...]:
        return tuple(map(sum, self.tensors))

    def experts_of(self, block: int) -> int:
        return sum(self.experts[block]) if self.experts else 0

    @property
    def head(self) -> int:
        """With the last norm, and whatever else lies outside the blocks."""
        return self.outer - self.table - self.per_layer_table

    @property
    def tied(self) -> bool:
        """Whether the embeddings serve as the head too."""
        return self.head < self.table // 2

    @property
    def total(self) -> int:
        return self.outer + sum(self.blocks)


@dataclass(frozen=True)
class Footprint:
    weights: Weights
    caches: Callable[[int, bool], list[int]]  # each layer's, for a context length, on a GPU or not
    working: Callable[[int, bool], int]  # likewise
    checkpoints: Callable[[int], int]  # RAM, for a context length
    loading: int = 0  # RAM that is needed only while it loads
    experts_used: float = 1  # the share of a layer's experts that a token needs

    def block_caches(self, context: int, on_gpu: bool) -> list[int]:
        """One for each block of weights. Files may hold blocks that are not run, or one block for several layers."""
        sizes = [0] * len(self.weights.blocks)
        for number, size in enumerate(self.caches(context, on_gpu) if sizes else ()):
            sizes[number % len(sizes)] += size
        return sizes


def weights_of(sizes: Mapping[str, int]) -> Weights:
    fused: Counter[str] = Counter()
    for name, size in sizes.items():  # transformers joins a block's experts
        fused[_EXPERT.sub("", name)] += size
    blocks = find_blocks(fused).values()
    tensors = tuple(tuple(fused[name] for name in names) for names in blocks)
    experts = tuple(tuple(fused[name] for name in names if re.search(GGUF_EXPERTS, name)) for names in blocks)
    outer, largest = sum(fused.values()) - sum(map(sum, tensors)), max(fused.values(), default=0)
    per_layer = sum(fused.pop(name) for name in [*fused] if _PER_LAYER_TABLE.search(name))
    table = max((size for name, size in fused.items() if _INPUT_TABLE.search(name)), default=0)
    return Weights(tensors, outer, table, largest, per_layer, experts)


def shapes_of(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    """Of every weight as a float, once each."""
    shapes = checkpoint.shapes
    if checkpoint.config.get("model_type") in WRAPPER_TYPES and not checkpoint.bitsandbytes:
        shapes = {name: shape for name, shape in shapes.items() if not is_beside_text(name)}
    if checkpoint.config.get("tie_word_embeddings") and any(map(_INPUT_TABLE.search, shapes)):
        shapes.pop("lm_head.weight", None)
    return shapes


def has_experts(checkpoint: Checkpoint) -> bool:
    return any(map(_EXPERT.search, checkpoint.tensors))


def torch_footprint(
    entry: ModelEntry, weights: Weights, value_bytes: int, extra: int = 0, loading: int = 0
) -> Footprint:
    """`extra` is what a quantized layer unpacks to compute."""
    shape, widest = entry.shape, max((layer.per_token for layer in entry.cache), default=0)

    def working(context: int, on_gpu: bool) -> int:
        step = min(context, GPU_STEP if on_gpu else CPU_STEP)
        activations = step * (3 * shape.inner + 8 * shape.hidden_size) * (value_bytes if on_gpu else 4)
        # One layer's cache is copied as it grows, and repeated for each query head. Then there is the mask.
        attention = context * (widest + 2 * shape.hidden_size + step)
        return activations + attention * value_bytes + 8 * 4 * shape.vocab_size + extra + (64 if on_gpu else 24) * MIB

    checkpoints = partial(checkpoint_bytes, () if entry.text_type in POOLED_TYPES else entry.cache, value_bytes)
    return Footprint(weights, torch_caches(entry, value_bytes), working, checkpoints, loading)


def torch_caches(entry: ModelEntry, value_bytes: int) -> Callable[[int, bool], list[int]]:
    return lambda context, _: torch_cache(entry.cache, value_bytes, entry.text_type in POOLED_TYPES, context)


def ggml_footprint(entry: ModelEntry, weights: Weights, cache: GgmlCache) -> Footprint:
    working = partial(ggml_working, entry.shape, cache)
    return Footprint(weights, cache.sizes, working, cache.checkpoints, experts_used=entry.experts_used)


def ggml_working(shape: Shape, cache: GgmlCache, context: int, on_gpu: bool, cpu_step: int = CPU_STEP) -> int:
    step = min(context, GPU_STEP if on_gpu else cpu_step)
    values = 3 * shape.inner + 4 * shape.hidden_size + context
    # For every head, which is seldom narrower.
    scores = context * shape.hidden_size // 64 if cache.flash_attention == "off" else 0
    logits = GGML_OUTPUTS if on_gpu else 8  # in RAM, the room for them costs nothing until it is used
    return 4 * (step * (values + scores) + logits * shape.vocab_size) + 8 * MIB
