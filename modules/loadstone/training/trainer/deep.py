"""A deep prefix as a transformers cache that a gradient can flow through."""

from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

_LONGEST_GAP = 1024


class _UnchangingLayer(DynamicLayer):  # type: ignore[misc]
    """Gradient checkpointing runs a layer twice, and a layer that grew would then hold its keys twice."""

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.cat([self.keys, keys], -2), torch.cat([self.values, values], -2)


def is_deep(prefix: torch.Tensor) -> bool:
    """A deep prefix is [slots, layers, keys then values, heads, head_dim]. Embeddings are [count, hidden_size]."""
    return len(prefix.shape) > 2


def frozen_layers(count: int) -> int:
    """Training the first layers gains nothing, and the backward pass can then stop early."""
    return count // 4


def gap_at(quantile: float) -> int:
    """Late in a chat, a prefix is far away. Positions left out after it teach it that, at no cost in tokens."""
    return int(_LONGEST_GAP * quantile**4)  # most are short


def cache_of(prefix: torch.Tensor, dtype: torch.dtype, *, grows: bool) -> DynamicCache:
    """Its layers keep every position. A sliding window is the mask's work."""
    cache = DynamicCache()
    layers = prefix.to(dtype).permute(1, 2, 3, 0, 4)
    frozen = frozen_layers(len(layers))
    for keys, values in (*layers[:frozen].detach(), *layers[frozen:]):
        layer = DynamicLayer() if grows else _UnchangingLayer()
        DynamicLayer.update(layer, keys[None], values[None])
        cache.layers.append(layer)
    return cache
