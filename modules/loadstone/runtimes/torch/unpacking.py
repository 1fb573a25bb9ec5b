"""Packed layers with a backward pass. Each unpacks its weights when it is used, and again for the gradient."""

from typing import Any

import numpy as np
import torch

from loadstone.formats.packed.layer import Grid, PackedLayer
from loadstone.formats.packed.reading import read_codes
from loadstone.formats.weights import WeightReader


class Unpackers:
    """Takes the place of `Kernels`."""

    def __init__(self, reader: WeightReader, device: torch.device) -> None:
        self._reader, self._device = reader, device

    def choose(self, layer: PackedLayer, grid: Grid) -> type:
        return _UnpackingLinear

    def build(self, kind: type, layer: PackedLayer, grid: Grid, bias: torch.Tensor | None) -> Any:
        return kind(read_codes(layer, self._reader), grid, bias).to(self._device)

    def finish(self, model: Any) -> None:
        pass


class _UnpackingLinear(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, codes: Any, grid: Grid, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = codes.shape
        self._two_in_a_byte = grid.bits <= 4 and self.out_features % 2 == 0
        self._even_groups = grid.in_order and self.in_features == grid.group_size * grid.scales.shape[1]
        if self._two_in_a_byte:
            low, high = np.split(codes, 2)
            codes = low | high << 4
        for name, values in {"codes": codes, "scales": grid.scales, "zeros": grid.zeros, "groups": grid.groups}.items():
            self.register_buffer(name, torch.tensor(values).contiguous())
        self.register_buffer("bias", bias)

    def unpacked(self, dtype: torch.dtype) -> torch.Tensor:
        codes = torch.cat([self.codes & 15, self.codes >> 4]) if self._two_in_a_byte else self.codes
        if not self._even_groups:
            zeros, scales = (values.index_select(1, self.groups) for values in (self.zeros, self.scales))
            return codes.float().sub_(zeros).mul_(scales).to(dtype)
        grouped = codes.float().view(*self.scales.shape, -1)
        return grouped.sub_(self.zeros[..., None]).mul_(self.scales[..., None]).flatten(1).to(dtype)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs = _Product.apply(inputs, self)
        return outputs if self.bias is None else outputs + self.bias


class _Product(torch.autograd.Function):  # type: ignore[misc]
    """Autograd's own product would keep every layer's unpacked weights until the backward pass."""

    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, layer: _UnpackingLinear) -> torch.Tensor:
        context.layer = layer
        return inputs @ layer.unpacked(inputs.dtype).T

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient @ context.layer.unpacked(gradient.dtype), None
