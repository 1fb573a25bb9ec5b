"""Does transformers' small steps in fewer calls. For one token, a call is most of the cost."""

import sys
from functools import partial
from typing import Any

import torch

from loadstone.runtimes.torch.modules import forward_name

# These compute the same norm. Gemma's, for one, does not.
_PLAIN_NORMS = frozenset(
    f"{family}RMSNorm"
    for family in (
        "Glm4", "Granite", "Llama", "Mistral", "Mixtral", "Olmo2", "Phi3", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe",
        "SmolLM3",
    )
)  # fmt: skip
# These turn the whole of each head, pairing its two halves.
_PLAIN_ROTATIONS = frozenset(
    ("gemma", "granite", "llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3")
)
_ZERO = torch.zeros(())


def fuse_small_steps(model: Any) -> None:
    """It changes the architecture's module too, so it is for a worker's process."""
    if not type(model).__module__.startswith("transformers."):
        return
    for module in model.modules():
        if type(module).__name__ in _PLAIN_NORMS:
            setattr(module, forward_name(module), partial(_norm, module._parameters, module.variance_epsilon))
    source: Any = sys.modules[type(model).__module__]
    if model.config.model_type in _PLAIN_ROTATIONS and not isinstance(source.apply_rotary_pos_emb, _Rotation):
        source.apply_rotary_pos_emb = _Rotation(source.apply_rotary_pos_emb)


def _norm(parameters: dict[str, torch.Tensor], epsilon: float, hidden: torch.Tensor) -> torch.Tensor:
    weight = parameters["weight"]
    if hidden.is_cpu and hidden.numel() == weight.numel() and hidden.dtype == weight.dtype:
        length = torch.linalg.vector_norm(hidden, dtype=torch.float32).item()
        return torch.addcmul(_ZERO, hidden, weight, value=(length * length / weight.numel() + epsilon) ** -0.5)
    return torch.rms_norm(hidden, hidden.shape[-1:], weight.to(hidden.dtype), epsilon)


class _Rotation:
    """For one token on a CPU, the rotation is a small matrix, which every layer shares."""

    def __init__(self, usual: Any) -> None:
        self._usual, self._cos, self._matrix = usual, None, _ZERO

    def __call__(self, query: Any, key: Any, cos: Any, sin: Any, *rest: Any, **named: Any) -> Any:
        if cos is not self._cos:
            if not cos.is_cpu or cos.numel() != cos.shape[-1] or cos.dtype != query.dtype or rest or named:
                return self._usual(query, key, cos, sin, *rest, **named)
            unit = torch.eye(cos.shape[-1], dtype=cos.dtype)[None, None]
            self._cos, self._matrix = cos, self._usual(unit, unit, cos, sin)[0][0, 0].T.contiguous()
        return torch.nn.functional.linear(query, self._matrix), torch.nn.functional.linear(key, self._matrix)
