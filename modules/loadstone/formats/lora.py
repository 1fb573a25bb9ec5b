"""PEFT's LoRA adapters."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadstone.errors import BadFileError
from loadstone.files import read_object
from loadstone.formats.weights import WeightReader, list_tensors

CONFIG_NAME = "adapter_config.json"
_WEIGHT_NAMES = ("adapter_model.safetensors", "adapter_model.bin")
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
# Variants that compute something other than an added product, or that need the base weights changed.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
)

_FUSED_EXPERTS = ("gate_up_proj", "up_proj", "down_proj")  # in the order in which a module has them
_INNER = ".base_layer"


@dataclass(frozen=True)
class LoraPair:
    """The layer's output gains `input @ down.T @ up.T`. The adapter's own scaling is in `up`.

    For a tensor of fused experts, both have a first axis for the experts.
    """

    down: NDArray[np.float32]  # [rank, inputs]
    up: NDArray[np.float32]  # [outputs, rank]

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.up.shape[:-1], self.down.shape[-1]


def read_lora(folder: Path) -> dict[str, LoraPair]:
    """By the path of the module that each pair adapts, or that of the fused experts' tensor."""
    config = read_object(folder / CONFIG_NAME)
    path = next((folder / name for name in _WEIGHT_NAMES if (folder / name).is_file()), None)
    if path is None:
        raise BadFileError(f"{folder.name} has no {_WEIGHT_NAMES[0]}. Download the adapter again.")
    if str(config.get("peft_type") or "LORA").strip().upper() != "LORA":
        raise BadFileError(f"{folder.name} is a {config['peft_type']} adapter, not a LoRA.")
    tensors, factors = list_tensors([path]), dict[str, dict[str, str]]()
    merge = "which cannot be applied to a running model. Merge it into the model with PEFT's merge_and_unload."
    if variant := next((key for key in _VARIANTS if config.get(key)), None):
        raise BadFileError(f"{CONFIG_NAME} in {folder.name} sets {variant}, {merge}")
    for name in tensors:
        if (match := _FACTOR.fullmatch(name)) is None:
            raise BadFileError(f"{path.name} in {folder.name} holds {name}, {merge}")
        factors.setdefault(match[1], {})[match[2]] = name
    if not factors:
        raise BadFileError(f"{path.name} in {folder.name} holds no tensors: it was saved empty. Use another copy.")

    reader, pairs = WeightReader(tensors), {}
    for module, names in factors.items():
        down, up = (np.asarray(reader.read(names[key]) if key in names else [], np.float32) for key in "AB")
        whole = down.ndim == up.ndim == 2 and len(down) == up.shape[1] > 0
        if not (whole and np.isfinite(down).all() and np.isfinite(up).all()):
            raise BadFileError(f"{module} in {path.name} of {folder.name} is damaged. Download the adapter again.")
        try:
            target = _target(config, module, factors)
            if target.rpartition(".")[2] in _FUSED_EXPERTS and target != module:
                down, up = _by_expert(down, up, int(_setting(config, "rank_pattern", "r", target)))
            scaling = np.float32(_scaling(config, target, down.shape[-2]))
        except (KeyError, IndexError, TypeError, ValueError, AttributeError, re.error):
            keys = "r, lora_alpha or target_parameters" if config.get("target_parameters") else "lora_alpha"
            raise BadFileError(f"{CONFIG_NAME} in {folder.name} gives no usable {keys}. Correct it.") from None
        pairs[target.removesuffix(".weight")] = LoraPair(down, up * scaling)
    return pairs


def _target(config: Mapping[str, Any], stored: str, every: Collection[str]) -> str:
    """The path of a module, or of one of its parameters.

    PEFT does not store which of `target_parameters` a pair is for. It wraps the module once for each, the first inmost.
    """
    module = stored.replace(_INNER, "")
    names = _FUSED_EXPERTS if module.endswith(".experts") else ("weight",)
    targets = [f".{target}" for target in config.get("target_parameters") or ()]
    wrapped = [f"{module}.{name}" for name in names if f".{module}.{name}".endswith(tuple(targets))]
    if not wrapped:
        return stored
    if module + _INNER * (len(wrapped) - 1) not in every:
        raise ValueError(stored)
    return wrapped[-1 - stored.count(_INNER)]


def _by_expert(down: NDArray[np.float32], up: NDArray[np.float32], rank: int) -> tuple[Any, Any]:
    """PEFT stores them as [experts * rank, inputs] and [outputs, rank * experts]."""
    return down.reshape(-1, rank, down.shape[1]), up.reshape(len(up), rank, -1).transpose(2, 0, 1)


def _setting(config: Mapping[str, Any], patterns: str, usual: str, target: str) -> float:
    overrides = (config.get(patterns) or {}).items()
    return float(next((value for key, value in overrides if re.fullmatch(rf"(.*\.)?({key})", target)), config[usual]))


def _scaling(config: Mapping[str, Any], target: str, rank: int) -> float:
    alpha = _setting(config, "alpha_pattern", "lora_alpha", target)
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def misfit(adapter: str, module: str, pair: LoraPair, shape: tuple[int, ...] | None) -> str | None:
    """Why the pair cannot adapt a layer of this shape: [outputs, inputs], or None if the model has no such layer."""
    if (own := pair.shape) == shape:
        return None
    found = f"this model's is {list(shape)}" if shape else "this model has no such layer"
    return (
        f"The LoRA {adapter} adapts {module} as {list(own)}, and {found}. Use it with the model that it was made for."
    )
