"""Makes one call of the eight that transformers spends on an RMS norm. For one token, a call is most of the cost."""

from functools import partial
from typing import Any

import torch

# These compute the same thing. Gemma's, for one, does not.
_PLAIN_NORMS = frozenset(
    f"{family}RMSNorm"
    for family in (
        "Glm4", "Granite", "Llama", "Mistral", "Mixtral", "Olmo2", "Phi3", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe",
        "SmolLM3",
    )
)  # fmt: skip


def fuse_small_steps(model: Any) -> None:
    for module in model.modules():
        kind = type(module)
        if kind.__name__ in _PLAIN_NORMS and kind.__module__.startswith("transformers."):
            # accelerate's hook calls the method that it found under another name.
            name = "_old_forward" if hasattr(module, "_old_forward") else "forward"
            setattr(module, name, partial(_norm, module._parameters, module.variance_epsilon))


def _norm(parameters: dict[str, torch.Tensor], epsilon: float, hidden: torch.Tensor) -> torch.Tensor:
    return torch.rms_norm(hidden, hidden.shape[-1:], parameters["weight"].to(hidden.dtype), epsilon)
