"""Looks into a model's attention while it reads: what each head asks for, and how strongly the text answers."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


class Asked(NamedTuple):
    """One layer's part of a pass."""

    queries: torch.Tensor  # [kv_heads, query heads of each, places, head_dim], rotated and scaled
    logsumexp: torch.Tensor  # of each query's scores. A new key that scores this much takes half of its attention


@contextmanager
def watching_attention() -> Iterator[list[Asked]]:
    """The list grows by one for each layer that runs. It stays empty for a model that computes attention by itself."""
    seen, sdpa = list[Asked](), ALL_ATTENTION_FUNCTIONS["sdpa"]

    def watch(query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor | None, options: dict[str, Any]) -> None:
        scaled = query[0].float() * (options.get("scaling") or query.shape[-1] ** -0.5)
        queries = scaled.unflatten(0, (key.shape[1], -1))
        scores = queries @ key[0, :, None].float().mT
        if mask is not None:
            scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        total = scores.logsumexp(-1)
        if (sinks := options.get("s_aux")) is not None:  # gpt-oss's, which are scores with no key
            total = total.logaddexp(sinks.float().view(*total.shape[:2], 1))
        seen.append(Asked(queries, total))

    def attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> Any:
        watch(query, key, attention_mask, options)
        is_eager = module.config._attn_implementation == "eager"
        own = sys.modules[type(module).__module__].eager_attention_forward if is_eager else sdpa
        return own(module, query, key, value, attention_mask, **options)

    ALL_ATTENTION_FUNCTIONS.update(sdpa=attend, eager=attend)
    try:
        yield seen
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"], ALL_ATTENTION_FUNCTIONS["eager"]
