"""What a transformers model needs, beside the embeddings, to read a span in or after a picture."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from loadstone.engine.runtime import Span


def is_bidirectional(text_config: Any) -> bool:
    """Whether a picture's tokens see one another."""
    return (
        text_config.model_type == "gemma3_text" or getattr(text_config, "use_bidirectional_attention", "") == "vision"
    )


@contextmanager
def picture_arguments(model: Any, span: Span, cache: Any, like: torch.Tensor) -> Iterator[dict[str, Any]]:
    """For one forward pass, inside the block. `like` has the model's device and type."""
    count, arguments = len(span.content), dict[str, Any]()
    order = torch.arange(span.position, span.position + count, device=like.device)[None]
    if span.positions is not None:  # transformers takes the plain order first, for its masks
        arguments["position_ids"] = torch.cat([order, torch.tensor(span.positions[:3]).to(order)])[:, None]
    if span.bidirectional:
        blocks = torch.cat([order.new_full((1, span.position), -1), order.new_zeros(1, count)], dim=1)
        make_masks = sys.modules[type(model).__module__].create_masks_for_vision_model
        text = model.config.get_text_config()
        arguments["attention_mask"] = make_masks(text, like.new_empty(1, count, 0), None, cache, order, blocks)
    width = model.config.get_text_config().hidden_size
    if not (isinstance(span.content, np.ndarray) and span.content.shape[1] > width):
        yield arguments
        return
    deepstack = {
        "visual_pos_masks": torch.ones_like(order, dtype=torch.bool),
        "deepstack_visual_embeds": [*torch.tensor(span.content[:, width:]).split(width, dim=1)],
    }

    def once(_module: object, inputs: object, named: dict[str, Any]) -> tuple[object, dict[str, Any]]:
        hook.remove()  # when layers are streamed, another pass starts before this one ends
        return inputs, named | deepstack

    with model.get_decoder().register_forward_pre_hook(once, with_kwargs=True) as hook:
        yield arguments
