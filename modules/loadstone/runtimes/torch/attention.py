"""Attention over one preallocated cache that all sequences share. transformers calls it in the place of its own."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from loadstone.runtimes.torch.quantized_cache import CacheGrids

_MOST_FOLDED = 32  # tokens


@dataclass
class Layout:
    """Where one step's tokens go in the cache, and what each of them may look at."""

    written: torch.Tensor  # [tokens] cells
    seen: slice | torch.Tensor  # cells
    masks: dict[int, torch.Tensor | None]  # a sliding window, or 0 -> [tokens, seen], to add. None lets all through
    _made: dict[object, tuple[Any, Any, torch.Tensor | None]] = field(default_factory=dict)

    def on(self, device: torch.device, window: int, folds: int) -> tuple[Any, Any, torch.Tensor | None]:
        """Layers may be on several cards."""
        if (key := (device, window, folds)) not in self._made:
            mask, seen = self.masks[window], self.seen
            self._made[key] = (
                self.written.to(device),
                seen if isinstance(seen, slice) else seen.to(device),
                None if mask is None else (mask.repeat(folds, 1) if folds > 1 else mask).to(device)[None, None],
            )
        return self._made[key]


class SharedAttention:
    def __init__(self, cell_count: int, windows: list[int], grids: CacheGrids | None = None) -> None:
        torch.backends.cuda.enable_cudnn_sdp(False)  # it compiles for each length, and every step has another
        self._cell_count, self._windows, self._grids = cell_count, windows, grids
        self.layers: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # keys and values: [1, heads, cells, width]
        self.layout: Layout | None = None

    def __call__(
        self, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: object,
        scaling: float | None = None, **__: object,
    ) -> tuple[torch.Tensor, None]:  # fmt: skip
        assert self.layout is not None
        layer, dtype = module.layer_idx, query.dtype
        if grids := self._grids and self._grids.of(layer, query.device):
            key, value = grids[0].codes(key), grids[1].codes(value)
            # The codes are never decoded. The keys' steps go into the query, and their middles cancel in the softmax.
            query = (query.unflatten(1, (key.shape[1], -1)) * grids[0].step[:, :, None]).flatten(1, 2).to(dtype)
        if layer not in self.layers:
            self.layers[layer] = self._allocate(key), self._allocate(value)
        keys, values = self.layers[layer]
        _, heads, count, width = query.shape
        shared_heads = key.shape[1]
        group = heads // shared_heads
        folded = count <= _MOST_FOLDED
        written, seen, mask = self.layout.on(query.device, self._windows[layer], group if folded else 1)
        keys, values = keys.index_copy_(2, written, key), values.index_copy_(2, written, value)
        keys, values = keys[:, :, seen], values[:, :, seen]
        if grids:
            keys, values = keys.to(dtype), values.to(dtype)
        # No key is repeated for its group of query heads. They become more tokens of one head, or a batch.
        if folded:
            query = query.reshape(1, shared_heads, group * count, width)
        else:
            query = query.reshape(shared_heads, group, count, width)
            keys, values = (part.transpose(0, 1).expand(-1, group, -1, -1) for part in (keys, values))
        output = scaled_dot_product_attention(query, keys, values, mask, scale=scaling)
        if grids:
            output = torch.addcmul(grids[1].middle, output.reshape(1, shared_heads, group * count, -1), grids[1].step)
            output = output.to(dtype)
        return output.reshape(1, heads, count, -1).transpose(1, 2).contiguous(), None

    def _allocate(self, like: torch.Tensor) -> torch.Tensor:
        """Zeros, because a mask hides any number, but not a NaN."""
        shape = (1, like.shape[1], self._cell_count, like.shape[3])
        if not like.is_cpu:
            return like.new_zeros(shape)
        # NumPy's zeros take no memory until they are used.
        return torch.from_numpy(np.zeros(shape, f"i{like.element_size()}")).view(like.dtype)
