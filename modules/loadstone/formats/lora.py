"""PEFT's LoRA adapters."""

import math
import re
from collections.abc import Mapping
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
    "target_parameters",
)


@dataclass(frozen=True)
class LoraPair:
    """The layer's output gains `input @ down.T @ up.T`. The adapter's own scaling is in `up`."""

    down: NDArray[np.float32]  # [rank, inputs]
    up: NDArray[np.float32]  # [outputs, rank]


def read_lora(folder: Path) -> dict[str, LoraPair]:
    """By the path of the module that each pair adapts."""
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
            pairs[module] = LoraPair(down, up * np.float32(_scaling(config, module, len(down))))
        except (KeyError, TypeError, ValueError, AttributeError, re.error):
            raise BadFileError(f"{CONFIG_NAME} in {folder.name} gives no usable lora_alpha. Correct it.") from None
    return pairs


def _scaling(config: Mapping[str, Any], module: str, rank: int) -> float:
    overrides = (config.get("alpha_pattern") or {}).items()
    alpha = next((value for key, value in overrides if re.fullmatch(rf"(.*\.)?({key})", module)), config["lora_alpha"])
    return float(alpha) / (math.sqrt(rank) if config.get("use_rslora") else rank)


def misfit(adapter: str, module: str, pair: LoraPair, shape: tuple[int, ...] | None) -> str | None:
    """Why the pair cannot adapt a layer of this shape: [outputs, inputs], or None if the model has no such layer."""
    own = len(pair.up), pair.down.shape[1]
    if own == shape:
        return None
    found = f"this model's is {list(shape)}" if shape else "this model has no such layer"
    return (
        f"The LoRA {adapter} adapts {module} as {list(own)}, and {found}. Use it with the model that it was made for."
    )
