"""A packed linear layer: how it is stored, and the neutral form that it is read into."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from loadstone.formats.packed.bits import Codes

Floats = NDArray[np.float32]


class Layout(Enum):
    GPTQ = "gptq"
    OLDEST_GPTQ = "gptq/oldest"
    GEMM = "awq/gemm"
    GEMV = "awq/gemv"
    GEMV_FAST = "awq/gemv_fast"  # also llm-awq's v2
    COMPRESSED = "compressed-tensors"

    @property
    def method(self) -> str:
        return self.value.partition("/")[0]

    @property
    def suffixes(self) -> tuple[str, ...]:
        """Of the tensors that a layer may have. The first holds the codes."""
        if self is Layout.COMPRESSED:
            return "weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape"
        return "qweight", "scales", "qzeros", "g_idx", "zeros", "scaled_zeros"


@dataclass(frozen=True)
class PackedLayer:
    path: str  # the module's, such as model.layers.0.mlp.up_proj
    layout: Layout
    outputs: int
    inputs: int
    bits: int
    group_size: int = 0  # 0: the tensors' values tell
    # GPTQ's first format stores each zero point less one: taken from each field, or from each word with borrows.
    zeros_less_one: Literal["field", "word"] | None = None


@dataclass(frozen=True)
class Grid:
    """weight[n, k] = scales[n, groups[k]] * (codes[n, k] - zeros[n, groups[k]])"""

    bits: int
    scales: Floats
    zeros: Floats
    groups: NDArray[np.int32]

    @property
    def group_size(self) -> int:
        return int(np.bincount(self.groups).max())

    @property
    def in_order(self) -> bool:
        return bool((self.groups == np.arange(len(self.groups)) // self.group_size).all())

    @property
    def symmetric(self) -> bool:
        return bool((self.zeros == 1 << (self.bits - 1)).all())

    @property
    def zeros_are_codes(self) -> bool:
        return bool((self.zeros == self.zeros.round().clip(0, (1 << self.bits) - 1)).all())

    def rows(self, chosen: slice | NDArray[np.intp]) -> "Grid":
        return Grid(self.bits, self.scales[chosen], self.zeros[chosen], self.groups)

    def weights(self, codes: Codes) -> Floats:
        weights: Floats = codes - self.zeros.take(self.groups, axis=1)
        weights *= self.scales.take(self.groups, axis=1)
        return weights
