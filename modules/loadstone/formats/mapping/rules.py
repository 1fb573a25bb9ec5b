"""What a mapping is made of."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadstone.errors import BadFileError, LoadstoneError
from loadstone.units import format_names

Metadata = dict[str, int | float | str]  # keys without the architecture's prefix
# Keys that do not change what the model computes.
_INERT_KEYS = {
    "_name_or_path", "_attn_implementation_autoset", "_from_model_config", "architectures", "attention_dropout",
    "attn_pdrop", "auto_map", "bos_token_id", "cache_implementation", "dtype", "embd_pdrop", "eos_token_id",
    "gradient_checkpointing", "initializer_range", "is_llama_config", "max_length", "max_sequence_length",
    "model_type", "pad_token_id", "pretraining_tp", "resid_pdrop", "task_specific_params", "torch_dtype",
    "transformers.js_config", "transformers_version", "unsloth_fixed", "unsloth_version", "use_cache",
}  # fmt: skip


class UnmappableError(LoadstoneError):
    """The message completes the sentence "It cannot be repacked, because ..."."""


class Config:
    """A config.json that knows which of its keys have been understood, and the names of the model's tensors."""

    def __init__(self, values: Mapping[str, Any], tensors: Collection[str]) -> None:
        self.tensors = tensors
        self._values, self._read = values, set(_INERT_KEYS)

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self._values.get(key, default)

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key) or default
        if not isinstance(value, int) or not 0 < value < 2**31:
            raise UnmappableError(f"its config.json gives no usable {key}")
        return value

    def layers(self, key: str, default: int | None = None) -> int:
        if (count := self.size(key, default)) > len(self.tensors):
            raise BadFileError(
                "config.json claims more layers than the weights have tensors. Download the model again."
            )
        return count

    def expect(self, key: str, *values: object) -> None:
        """The key is understood only if it is absent or has one of these values."""
        if (value := self.get(key, values[0])) not in values:
            raise UnmappableError(f"its config.json sets {key} to {str(value)[:60]}")

    def ignore(self, *keys: str) -> None:
        self._read.update(keys)

    def finish(self) -> None:
        if unknown := sorted(self._values.keys() - self._read):
            raise UnmappableError(
                f"its config.json has settings that the mapping does not know: {format_names(unknown)}"
            )


@dataclass(frozen=True)
class TensorRule:
    source: str
    target: str
    shape: tuple[int, ...]  # in the target
    rotary_heads: int = 0
    transposed: bool = False  # where the source is a float tensor
    plus_one: bool = False


def rotary_row_order(rows: int, heads: int) -> NDArray[np.intp]:
    """transformers rotates each head's two halves against each other; llama.cpp's Llama rotates neighbouring rows."""
    return np.arange(rows).reshape(heads, 2, -1).swapaxes(1, 2).reshape(-1)


@dataclass(frozen=True)
class GgufMapping:
    architecture: str
    metadata: Metadata
    rules: list[TensorRule]
    computed: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    holds_up_to: tuple[int, str] | None = None  # a context length past which llama.cpp would differ, and why
    unused_prefixes: tuple[str, ...] = ()
    must_be_zero: tuple[str, ...] = ()
