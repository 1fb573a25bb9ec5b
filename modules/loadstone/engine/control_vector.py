"""A control vector: a direction for each layer, which is added to its output at every position."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class ControlVector:
    # [layers - 1, hidden_size], scaled already. As in llama.cpp, the first layer has none.
    directions: NDArray[np.float32] = field(repr=False)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(np.ascontiguousarray(self.directions).data).hexdigest()
