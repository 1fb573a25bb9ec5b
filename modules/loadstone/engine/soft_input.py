"""What soft prompts are to the engine: embeddings, a deep prefix, or either of them with a control vector."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from loadstone.engine.control_vector import ControlVector
from loadstone.engine.kv_prefix import KvPrefix


@dataclass(frozen=True, eq=False)
class Steered:
    """A control vector, which takes no place in a prompt, and whatever is stacked with it."""

    vector: ControlVector
    front: NDArray[np.float32] | KvPrefix | None = None

    def __len__(self) -> int:
        return 0 if self.front is None else len(self.front)


SoftInput = NDArray[np.float32] | KvPrefix | Steered
