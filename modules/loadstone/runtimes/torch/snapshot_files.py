"""Snapshots and checkpoints as bytes. Reading them builds only tensors and the classes named here, and runs no code."""

import io
from typing import IO, Any

import torch
from transformers import cache_utils

from loadstone.runtimes.torch.cache_copies import CacheCopy
from loadstone.runtimes.torch.pool import PoolSnapshot

_BASES = (cache_utils.Cache, cache_utils.CacheLayerMixin, cache_utils.LinearAttentionCacheLayerMixin)
_CACHES = [one for one in vars(cache_utils).values() if isinstance(one, type) and issubclass(one, _BASES)]


def write_snapshot(snapshot: CacheCopy | PoolSnapshot, file: IO[bytes]) -> None:
    torch.save(snapshot, file)


def read_snapshot(data: bytes) -> Any:
    with torch.serialization.safe_globals([CacheCopy, PoolSnapshot, *_CACHES]):
        return torch.load(io.BytesIO(data), weights_only=True)
