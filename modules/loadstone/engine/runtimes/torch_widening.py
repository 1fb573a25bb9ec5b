"""A CPU without instructions for 16-bit floats reads a prompt several times faster in float32."""

from typing import Any

import torch

_FEWEST_TOKENS = 8  # below this, converting the weights costs more than it saves
_VALUES_AT_ONCE = 2**20


class _WideningLinear(torch.nn.Linear):  # type: ignore[misc]
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        weight, rows = self.weight, inputs.reshape(-1, inputs.shape[-1])
        if len(rows) < _FEWEST_TOKENS or weight.dtype == torch.float32:
            return super().forward(inputs)
        count, rows = max(1, _VALUES_AT_ONCE // weight.shape[1]), rows.float()
        result = inputs.new_empty(len(rows), len(weight))
        wide = rows.new_empty(min(count, len(weight)), weight.shape[1])
        for start in range(0, len(weight), count):
            part = slice(start, start + count)
            bias = None if self.bias is None else self.bias[part].float()
            result[:, part] = torch.nn.functional.linear(rows, wide[: len(weight) - start].copy_(weight[part]), bias)
        return result.view(*inputs.shape[:-1], -1)


def widen_products(model: Any, dtype: torch.dtype) -> None:
    supported = {torch.float16: "_is_mkldnn_fp16_supported", torch.bfloat16: "_is_mkldnn_bf16_supported"}
    if dtype not in supported or (
        torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, supported[dtype])()
    ):
        return
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = _WideningLinear
            if hasattr(module, "_old_forward"):  # accelerate's hook has wrapped the method that it found
                module._old_forward = _WideningLinear.forward.__get__(module)
