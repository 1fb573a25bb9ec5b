"""A stored tensor, as a file's header describes it."""

import math
from pathlib import Path
from typing import NamedTuple

FLOAT_TYPES = ("float16", "bfloat16", "float32")
TYPE_BYTES = {
    "float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "int64": 8, "int32": 4, "int16": 2, "int8": 1, "uint8": 1,
    "bool": 1, "float8_e4m3fn": 1, "float8_e5m2": 1,
}  # fmt: skip


class TensorInfo(NamedTuple):
    dtype: str  # torch's name for it, such as "bfloat16"
    shape: tuple[int, ...]
    path: Path

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.elements * TYPE_BYTES.get(self.dtype, 1)
