"""Learnt embedding rows that go in front of a prompt."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from loadstone.errors import LoadstoneError


@dataclass(frozen=True)
class SoftPrompt:
    name: str  # its file's stem
    rows: NDArray[np.float32]  # [count, width]
    title: str = ""
    author: str = ""
    description: str = ""

    def check_fits(self, model: str, width: int, context_length: int) -> None:
        count, own_width = self.rows.shape
        if own_width != width:
            raise LoadstoneError(
                f"The soft prompt {self.name} is {own_width} wide, and the embeddings of {model} are {width} wide. "
                "Use it with the model that it was trained for, or choose none."
            )
        if count >= context_length:
            raise LoadstoneError(
                f"The soft prompt {self.name} has {count} rows, which fill the context of {model} "
                f"({context_length} tokens). Load the model with a larger context_length."
            )
