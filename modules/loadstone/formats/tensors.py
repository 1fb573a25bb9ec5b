"""A stored tensor, as a file's header describes it."""

import math
from pathlib import Path
from typing import NamedTuple

FLOAT_TYPES = ("float16", "bfloat16", "float32")


class TensorInfo(NamedTuple):
    dtype: str  # torch's name for it, such as "bfloat16"
    shape: tuple[int, ...]
    path: Path

    @property
    def elements(self) -> int:
        return math.prod(self.shape)
