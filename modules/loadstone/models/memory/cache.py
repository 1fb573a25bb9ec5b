"""The bytes of each layer's cache, as each runtime lays it out."""

from collections.abc import Sequence
from dataclasses import dataclass

from loadstone.engine.runtime import CPU_STEP, GPU_STEP
from loadstone.engine.state_checkpoints import RESERVED_CHECKPOINTS
from loadstone.models.catalog.layer_cache import LayerCache

_GGML_BYTES = {"f16": 2, "q8_0": 34 / 32, "q4_0": 18 / 32}  # a value
_GGML_PADDING = 256  # cells
_STATE_BYTES = 4  # recurrent states are kept in float32
_MOST_SEQUENCES, _MOST_RECURRENT_SEQUENCES = 32, 8
_TORCH_SEQUENCES = 8  # of a model that keeps transformers' own caches


@dataclass(frozen=True)
class GgmlCache:
    """llama.cpp's. The sequences share the context, but each has a recurrent state and a window's cells of its own."""

    layers: Sequence[LayerCache]
    flash_attention: str = "auto"
    cache_type: str = "f16"
    sequences: int = _MOST_SEQUENCES
    swa_full: bool = True
    state_copies: int = 1  # more, to take a multi-token head's drafts back

    def sizes(self, context: int, on_gpu: bool) -> list[int]:
        flash = self.flash_attention != "off"
        # Without flash attention, values cannot be quantized, and every layer's are as wide as the widest.
        key_bytes, value_bytes = _GGML_BYTES[self.cache_type], _GGML_BYTES[self.cache_type if flash else "f16"]
        widest = 0 if flash else max((layer.values for layer in self.layers), default=0)
        step, sizes = GPU_STEP if on_gpu else CPU_STEP, []
        for layer in self.layers:
            cells = context
            if layer.window and not self.swa_full:
                cells = min(context, layer.window * self.sequences + step)
            cells += -cells % _GGML_PADDING
            cell = layer.keys * key_bytes + (max(layer.values, widest) if layer.values else 0) * value_bytes
            sizes.append(int(cells * cell) + layer.state * self.state_copies * self.sequences * _STATE_BYTES)
        return sizes

    def checkpoints(self, context: int) -> int:
        value_bytes = _GGML_BYTES["f16" if self.flash_attention == "off" else self.cache_type]
        return checkpoint_bytes(self.layers, value_bytes, context)


def ggml_caches(layers: Sequence[LayerCache], flash_attention: str, cache_type: str) -> list[GgmlCache]:
    """The ways to lay it out, from the most capable to the smallest."""
    recurrent, windowed = any(layer.state for layer in layers), any(layer.window for layer in layers)
    most = _MOST_RECURRENT_SEQUENCES if recurrent else _MOST_SEQUENCES
    ways = [(most, True)]
    if recurrent or windowed:
        ways += [(count, False) for count in (32, 16, 8, 4, 2) if count <= most]
    return [GgmlCache(layers, flash_attention, cache_type, *way) for way in ways]


def torch_cache(layers: Sequence[LayerCache], value_bytes: int, pooled: bool, context: int) -> list[int]:
    """A pool keeps the whole context for every layer. transformers' own caches drop what a window has passed."""
    sizes = []
    for layer in layers:
        cells = context if pooled or not layer.window else min(context, layer.window * _TORCH_SEQUENCES)
        sizes.append(cells * layer.per_token * value_bytes + layer.state * _TORCH_SEQUENCES * _STATE_BYTES)
    return sizes


def checkpoint_bytes(layers: Sequence[LayerCache], value_bytes: float, context: int) -> int:
    """Of the state checkpoints that are always kept. Each holds one sequence's states and windows."""
    windows = sum(min(layer.window, context) * layer.per_token for layer in layers) * value_bytes
    return RESERVED_CHECKPOINTS * int(windows + sum(layer.state for layer in layers) * _STATE_BYTES)


def cache_growth(layers: Sequence[LayerCache], context: int, longer: int) -> float:
    """About the share by which a cache grows with a longer context. Recurrent states do not grow."""
    before, after = (sum(torch_cache(layers, 2, True, length)) for length in (context, longer))
    return max(0, after / before - 1) if before else 0
