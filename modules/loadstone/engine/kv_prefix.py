"""A deep prefix: keys and values for every layer, which are put in a sequence's cache and never computed."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class KvShape:
    layers: int
    heads: int  # of keys and values
    head_dim: int

    @property
    def width(self) -> int:
        """The numbers in one slot."""
        return 2 * self.layers * self.heads * self.head_dim

    def __str__(self) -> str:
        return f"{self.layers} layers, each with {self.heads} key heads of size {self.head_dim}"


@dataclass(frozen=True, eq=False)
class KvPrefix:
    """As transformers caches them, so the keys have been rotated for their positions."""

    values: NDArray[np.float32] = field(repr=False)  # [slots, layers, keys then values, heads, head_dim], as in PEFT

    @classmethod
    def of_rows(cls, rows: NDArray[np.float32], shape: KvShape) -> "KvPrefix":
        return cls(rows.reshape(len(rows), shape.layers, 2, shape.heads, shape.head_dim))

    def __len__(self) -> int:
        return len(self.values)

    def keys(self) -> list[int]:
        """For the prefix cache. Like a soft prompt's, they are negative."""
        first = -1 - int.from_bytes(self.digest[:12])
        return [*range(first, first - len(self), -1)]

    @cached_property
    def digest(self) -> bytes:
        """Once it is known, it goes to a worker with the values."""
        return hashlib.sha256(np.ascontiguousarray(self.values).data).digest()
