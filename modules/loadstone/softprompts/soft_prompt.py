"""What steers a model without words: embeddings, a deep prefix's keys and values, or a control vector."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadstone.engine.kv_prefix import KvPrefix, KvShape
from loadstone.engine.runtime import RuntimeFacts
from loadstone.errors import BadFileError, LoadstoneError

FloatArray = NDArray[np.float32]

_LARGEST_HALF = 65504
# Parts of a model's name that tell how it is stored, not which model it is.
_STORAGE_WORDS = re.compile(
    r"(?<![a-z0-9])(gg(uf|ml)(v\d)?|gptq|awq|gem[mv]|fast|bnb|hf|bin|pth?|safetensors|[bn]?fp?(4|8|16|32)|(int|w|g)\d+"
    r"|i?q\d(_[0-9a-z]{1,3})*|\d+-?bits?|\d+g|act-?order|\d{5}-of-\d{5})(?![a-z0-9])"
)


@dataclass(frozen=True)
class SoftPrompt:
    name: str  # in the library
    prompt_embeds: FloatArray  # [count, hidden_size]; or slots, as PEFT flattens them; or directions, from layer 1
    title: str = ""
    author: str = ""
    description: str = ""
    base_models: tuple[str, ...] = ()  # what its file says that it was made for
    provenance: Mapping[str, Any] = field(default_factory=dict)  # how Loadstone made it
    kv_shape: KvShape | None = None  # if it is a deep prefix
    is_control_vector: bool = False

    @property
    def is_shallow(self) -> bool:
        """Whether it is embeddings."""
        return not (self.kv_shape or self.is_control_vector)

    @property
    def kind(self) -> str:
        return "soft prompt" if self.is_shallow else "deep prefix" if self.kv_shape else "control vector"

    @property
    def positions(self) -> int:
        """How much of the context it takes."""
        return 0 if self.is_control_vector else len(self.prompt_embeds)

    @property
    def size(self) -> str:
        count, width = self.prompt_embeds.shape
        if self.is_control_vector:
            return f"a control vector, {width} wide"
        return f"a deep prefix of {count} slots" if self.kv_shape else f"{count} vectors, {width} wide"

    @cached_property
    def kv_prefix(self) -> KvPrefix:
        """Always the same object, so that it is hashed once."""
        assert self.kv_shape
        return KvPrefix.of_rows(self.prompt_embeds, self.kv_shape)

    def check_runs_on(self, model: str, runtime: RuntimeFacts) -> None:
        if self.is_control_vector:
            self._check_steers(model, runtime)
        elif not self.kv_shape:
            self.check_fits(model, runtime.hidden_size)
        elif not runtime.kv_shape:
            raise LoadstoneError(f"{model} cannot take {self.name}, which is a deep prefix. {runtime.why_no_prefix}")
        elif self.kv_shape != runtime.kv_shape:
            raise LoadstoneError(
                f"The deep prefix {self.name} is for a model with {self.kv_shape}, and {model} has "
                f"{runtime.kv_shape}. Use it with the model that it was trained for."
            )

    def _check_steers(self, model: str, runtime: RuntimeFacts) -> None:
        if not runtime.residual_shape:
            raise LoadstoneError(
                f"{model} cannot take {self.name}, which is a control vector: this loader does not reach its layers. "
                "Use another loader."
            )
        (last, own), (layers, width) = self.prompt_embeds.shape, runtime.residual_shape
        if own != width or last > layers:  # llama.cpp allows one direction past the last layer
            raise LoadstoneError(
                f"The control vector {self.name} is {own} wide and reaches layer {last}, and {model} is {width} wide "
                f"with {layers} layers. Use it with the model that it was made for, or make one for this model."
            )

    def misfit(self, model: str, runtime: RuntimeFacts) -> str | None:
        try:
            self.check_runs_on(model, runtime)
        except LoadstoneError as error:
            return str(error)
        return None

    def check_shallow(self, to: str) -> None:
        if not self.is_shallow:
            raise LoadstoneError(f"{self.name} is a {self.kind}, which has no embeddings to {to}.")

    def check_fits(self, model: str, hidden_size: int) -> None:
        """Of embeddings. `hidden_size` is 0 for a runtime that takes none."""
        if not hidden_size:
            raise LoadstoneError(
                f"llama.cpp cannot give {model} a soft prompt: it takes only text for this architecture. "
                "Leave the soft prompt out, or load the model's transformers folder with a PyTorch loader."
            )
        if (own := self.prompt_embeds.shape[1]) != hidden_size:
            raise LoadstoneError(
                f"The soft prompt {self.name} is {own} wide, and the embeddings of {model} are {hidden_size} wide. "
                "Use it with the model that it was trained for, or move it to this one in the Soft prompts tab."
            )

    def warning(self, model: str) -> str | None:
        """Equal width does not mean the same model. Only the names can be compared."""
        if not self.base_models or any(_identities(base) & _identities(model) for base in self.base_models):
            return None
        return f"{self.name} was made for {' or '.join(self.base_models)}. With {model}, it may do little or harm."


def checked_embeds(values: FloatArray, where: str, *, batched: bool = True) -> FloatArray:
    """`batched` lets [1, count, hidden_size] pass, which is how a model takes them."""
    prompt_embeds = values[0] if batched and values.ndim == 3 and len(values) == 1 else values
    if prompt_embeds.ndim != 2 or not prompt_embeds.size:
        raise BadFileError(f"{where} has shape {list(values.shape)}. A soft prompt has two dimensions: rows and width.")
    if bad := np.flatnonzero(~np.isfinite(prompt_embeds).all(axis=1)).tolist():
        raise BadFileError(
            f"{where} has NaN or infinite values, first in row {bad[0] + 1}. Its training diverged. "
            "Use an earlier save."
        )
    return prompt_embeds


def check_in_range(values: FloatArray, where: str) -> None:
    """An infinity in a 16-bit cache could reach the other requests that share it."""
    if not -_LARGEST_HALF <= values.min() <= values.max() <= _LARGEST_HALF:
        raise BadFileError(f"{where} has NaN, or values past {_LARGEST_HALF:,}. Use an earlier save, or make it again.")


def _identities(name: str) -> set[str]:
    """The last part of a path names the model. For a file, its folder may instead."""
    parts = name.lower().replace("\\", "/").split("/snapshots/")[0].strip("/").split("/")
    is_file = parts[-1].endswith((".gguf", ".bin", ".pt", ".pth", ".safetensors"))
    words = (_STORAGE_WORDS.sub("", part.split("--")[-1]) for part in parts[-1 - is_file :])
    return {re.sub(r"[\W_]", "", word) for word in words} - {""}
