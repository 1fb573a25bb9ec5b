"""Copies of a transformers cache in RAM: whole, to swap it out, or as a checkpoint of what cannot be cropped."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionCacheLayerMixin,
)

# Their keys and values have a row for every position. A subclass may keep anything, so it is copied.
_KEEP_EVERY_POSITION = (DynamicLayer, LinearAttentionAndFullAttentionLayer)


class CacheCopy:
    def __init__(self, cache: Any, length: int, *, partial: bool) -> None:
        self.length = length
        left_out = _full_attention(cache) if partial else {}
        self._left_out = [*left_out]
        memo: dict[int, Any] = {id(part): None for layer in left_out.values() for part in (layer.keys, layer.values)}
        self._homes: list[tuple[torch.Tensor, torch.device]] = []
        for tensor in _tensors(cache):
            if id(tensor) not in memo:
                memo[id(tensor)] = tensor.to("cpu", copy=True)
                self._homes.append((memo[id(tensor)], tensor.device))
        self._cache = copy.deepcopy(cache, memo)
        self.nbytes: int = sum(tensor.nbytes for tensor, _ in self._homes)

    def restored(self, longer: Any = None) -> Any:
        """A new cache. What a partial copy left out comes from `longer`, the cache of a text with the same start."""
        cache = copy.deepcopy(self._cache, {id(tensor): tensor.to(home, copy=True) for tensor, home in self._homes})
        for number in self._left_out:
            own, theirs = cache.layers[number], longer.layers[number]
            own.keys, own.values = theirs.keys[..., : self.length, :], theirs.values[..., : self.length, :]
        return cache


def is_recurrent(cache: object) -> bool:
    return not isinstance(cache, Cache) or any(isinstance(x, LinearAttentionCacheLayerMixin) for x in cache.layers)


def shortest_window(cache: object) -> int | None:
    return min(filter(None, map(_window, getattr(cache, "layers", ()))), default=None)


def cache_bytes(cache: object) -> int:
    return sum(tensor.nbytes for tensor in _tensors(cache))


def largest_checkpoint_bytes(cache: Any, context_length: int) -> int:
    """Judged from a cache that holds one position."""
    size, left_out = cache_bytes(cache), _full_attention(cache)
    for number, layer in enumerate(getattr(cache, "layers", ())):
        positions = 0 if number in left_out else min(_window(layer) or context_length, context_length)
        size += (positions - 1) * cache_bytes([getattr(layer, part, None) for part in ("keys", "values")])
    return size


def _window(layer: object) -> int | None:
    return getattr(layer, "sliding_window", None)


def _full_attention(cache: Any) -> dict[int, Any]:
    layers = enumerate(cache.layers if isinstance(cache, Cache) else ())
    return {number: layer for number, layer in layers if type(layer) in _KEEP_EVERY_POSITION and layer.get_seq_length()}


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
    elif isinstance(value, Cache | CacheLayerMixin | LinearAttentionCacheLayerMixin) or "Cache" in type(value).__name__:
        yield from _tensors(vars(value))
