"""Moves a deep prefix into and out of a cache's layers. Each is keys and values, as [1, heads, slots, head_dim]."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from loadstone.engine.kv_prefix import KvPrefix, KvShape

Layers = Sequence[Sequence[torch.Tensor]]


def cache_layers(cache: Any) -> Layers:
    """Empty, unless it is a plain cache of keys and values."""
    is_plain = type(cache) is DynamicCache and {*map(type, cache.layers)} <= {DynamicLayer, DynamicSlidingWindowLayer}
    return [(layer.keys, layer.values) for layer in cache.layers if layer.keys is not None] if is_plain else []


def shape_of(layers: Layers, count: int) -> KvShape | None:
    """If the model's `count` layers all keep keys and values of one shape."""
    shapes = {(part.shape[1], part.shape[-1]) for layer in layers for part in layer}
    return KvShape(count, *shapes.pop()) if len(layers) == count and len(shapes) == 1 else None


def prefix_of(layers: Layers) -> KvPrefix:
    stacked = torch.stack([torch.stack([part[0].float().cpu() for part in layer]) for layer in layers])
    return KvPrefix(stacked.permute(3, 0, 1, 2, 4).contiguous().numpy())


def layers_of(prefix: KvPrefix) -> Layers:
    return [[part[None] for part in layer] for layer in torch.tensor(prefix.values).permute(1, 2, 3, 0, 4)]
