"""Faster matrix products on a CPU, where PyTorch's own choice is a slow one."""

import math
from typing import Any

import torch

_FEWEST_TOKENS = 12  # below this, converting the weights costs more than it saves
_VALUES_AT_ONCE = 2**20
_MOST_TO_SPLIT = 16  # tokens


class _SplittingLinear(torch.nn.Linear):  # type: ignore[misc]
    """On AMD's processors MKL multiplies a few rows with one thread. It spreads a batch of products over all."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        weight, rows = self.weight, inputs.reshape(-1, inputs.shape[-1])
        parts = math.gcd(weight.shape[0], 1 << (torch.get_num_threads() - 1).bit_length())
        if rows.shape[0] > _MOST_TO_SPLIT or parts == 1:
            return super().forward(inputs)
        result = torch.bmm(weight.unflatten(0, (parts, -1)), rows.T.expand(parts, -1, -1))
        result = result.flatten(0, 1).T.contiguous().view(*inputs.shape[:-1], -1)
        return result if self.bias is None else result + self.bias


class _WideningLinear(torch.nn.Linear):  # type: ignore[misc]
    """Without instructions for 16-bit floats, a prompt is read several times faster in float32."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        weight = self._parameters["weight"]  # the attribute is found only after a failed search
        if inputs.numel() < _FEWEST_TOKENS * self.in_features or weight.dtype == torch.float32:
            return torch.nn.functional.linear(inputs, weight, self._parameters["bias"])
        count, rows = max(1, _VALUES_AT_ONCE // weight.shape[1]), inputs.reshape(-1, inputs.shape[-1]).float()
        result = inputs.new_empty(len(rows), len(weight))
        wide = rows.new_empty(min(count, len(weight)), weight.shape[1])
        for start in range(0, len(weight), count):
            part = slice(start, start + count)
            bias = None if self.bias is None else self.bias[part].float()
            result[:, part] = torch.nn.functional.linear(rows, wide[: len(weight) - start].copy_(weight[part]), bias)
        return result.view(*inputs.shape[:-1], -1)


def tune_products(model: Any, dtype: torch.dtype) -> None:
    supported = {torch.float16: "_is_mkldnn_fp16_supported", torch.bfloat16: "_is_mkldnn_bf16_supported"}
    kind: Any = _SplittingLinear if torch.backends.mkl.is_available() else None
    if dtype in supported:
        native = torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, supported[dtype])()
        kind = None if native else _WideningLinear
    for module in model.modules():
        if kind and type(module) is torch.nn.Linear:
            module.__class__ = kind
            if hasattr(module, "_old_forward"):  # accelerate's hook has wrapped the method that it found
                module._old_forward = kind.forward.__get__(module)
