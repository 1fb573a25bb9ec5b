"""Learnt embedding vectors that go in front of a prompt."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadstone.errors import BadFileError, LoadstoneError

FloatArray = NDArray[np.float32]

# Parts of a model's name that tell how it is stored, not which model it is.
_STORAGE_WORDS = re.compile(
    r"(?<![a-z0-9])(gg(uf|ml)(v\d)?|gptq|awq|gem[mv]|fast|bnb|hf|bin|pth?|safetensors|[bn]?fp?(4|8|16|32)|(int|w|g)\d+"
    r"|i?q\d(_[0-9a-z]{1,3})*|\d+-?bits?|\d+g|act-?order|\d{5}-of-\d{5})(?![a-z0-9])"
)


@dataclass(frozen=True)
class SoftPrompt:
    name: str  # in the library
    prompt_embeds: FloatArray  # [count, hidden_size]
    title: str = ""
    author: str = ""
    description: str = ""
    base_models: tuple[str, ...] = ()  # what its file says that it was made for
    provenance: Mapping[str, Any] = field(default_factory=dict)  # how Loadstone made it

    def check_fits(self, model: str, hidden_size: int) -> None:
        """`hidden_size` is 0 for a runtime that takes no embeddings."""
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


def _identities(name: str) -> set[str]:
    """The last part of a path names the model. For a file, its folder may instead."""
    parts = name.lower().replace("\\", "/").split("/snapshots/")[0].strip("/").split("/")
    is_file = parts[-1].endswith((".gguf", ".bin", ".pt", ".pth", ".safetensors"))
    words = (_STORAGE_WORDS.sub("", part.split("--")[-1]) for part in parts[-1 - is_file :])
    return {re.sub(r"[\W_]", "", word) for word in words} - {""}
