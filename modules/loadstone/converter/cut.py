"""Cuts a model down to a size that is quick to run twice: its first layers, experts, neurons and tokens."""

import copy
import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_MAPPING
from transformers.core_model_loading import revert_weight_conversion

from loadstone.converter.job import LAYER
from loadstone.converter.library import Weights, config_of
from loadstone.converter.tracing import evaluate

WINDOW = 16  # so that a short text passes it
_FEWEST_LAYERS, _SMALL_MODEL = 4, 50_000_000  # a model under that many parameters keeps all its layers
_LIMITS = {"vocab_size": 4096, "intermediate_size": 2048}  # for every key with that in its name
_FEWEST_EXPERTS = 8
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_EXPERT = re.compile(r"\.experts\.(\d+)\.")


def cut_down(values: Mapping[str, Any], weights: Weights) -> tuple[Any, dict[str, torch.Tensor]]:
    """transformers' config of the smaller model, and its weights."""
    whole = config_of(values)
    layers = _layers_to_keep(whole, weights)
    small = _with_layers(whole.to_dict(), whole.num_hidden_layers, layers)
    small[type(whole).attribute_map.get("num_hidden_layers", "num_hidden_layers")] = layers
    experts = _narrow(small)
    config = config_of(small)
    shapes, kept = _shapes(config), {}
    for name, make in weights.items():
        layer, expert = LAYER.search(name), _EXPERT.search(name)
        if not (layer and int(layer[1]) >= layers) and not (expert and int(expert[1]) >= experts):
            lazy, shape = make(), shapes.get(name, ())
            kept[name] = evaluate(lazy[tuple(map(slice, shape))] if 0 < len(shape) == lazy.ndim else lazy)
    return config, kept


def model_class(config: Any) -> Any:
    """Some vision models' language part has no class with a head."""
    return (MODEL_FOR_CAUSAL_LM_MAPPING if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else MODEL_MAPPING)[type(config)]


def _layers_to_keep(config: Any, weights: Weights) -> int:
    """Enough to have one of each kind."""
    count = config.num_hidden_layers
    if sum(math.prod(make().shape) for make in weights.values()) < _SMALL_MODEL:
        return int(count)
    kinds = [{kind} for kind in getattr(config, "layer_types", None) or [""] * count]
    for name in weights:
        if (layer := LAYER.search(name)) and int(layer[1]) < count:
            kinds[int(layer[1])].add(name[layer.end() :])
    own_cache = count - (getattr(config, "num_kv_shared_layers", 0) or 0)  # the others cannot run without all of these
    return int(min(count, max(_FEWEST_LAYERS, *(kinds.index(kind) + 1 for kind in kinds[:own_cache]))))


def _with_layers(values: dict[str, Any], count: int, kept: int) -> dict[str, Any]:
    for key, value in values.items():
        if key == "num_kv_shared_layers":
            values[key] = max(0, (value or 0) - (count - kept))
        elif key == "per_layer_config" and value:
            values[key] = {layer: own for layer, own in value.items() if int(layer) < kept}
        elif isinstance(value, list | tuple | str) and len(value) == count and _is_per_layer(key, value):
            values[key] = value[:kept]
        elif isinstance(value, list) and re.search("layers|idx|indices", key):
            values[key] = [layer for layer in value if not isinstance(layer, int) or layer < kept]
    return values


def _is_per_layer(key: str, value: object) -> bool:
    return "pattern" in key if isinstance(value, str) else not re.search("token_id|architectures|time_step", key)


def _narrow(values: dict[str, Any]) -> float:
    """Returns how many experts are left."""
    experts = math.inf
    for key, value in values.items():
        if key.endswith("_token_id"):
            values[key] = 0 if key == "pad_token_id" else None
        elif not isinstance(value, int):
            continue
        elif key in _EXPERT_COUNTS:
            groups, used = values.get("n_group") or 1, values.get("num_experts_per_tok") or values.get("top_k_experts")
            experts = values[key] = min(value, groups * math.ceil(max(_FEWEST_EXPERTS, 2 * (used or value)) / groups))
        elif key == "sliding_window" and value < values.get("max_position_embeddings", math.inf):
            values[key] = min(value, WINDOW)
        else:
            values[key] = min([value, *(limit for part, limit in _LIMITS.items() if part in key)], key=int)
    return experts


def _shapes(config: Any) -> dict[str, tuple[int, ...]]:
    """By the names of the model's parameters, and by those that it is saved under."""
    with torch.device("meta"):
        model = model_class(config)(copy.deepcopy(config))
    state = model.state_dict()
    shapes = {name: tuple(one.shape) for name, one in (state | revert_weight_conversion(model, dict(state))).items()}
    if "lm_head.weight" not in shapes and "embed_tokens.weight" in shapes:
        shapes = {f"model.{name}": shape for name, shape in shapes.items()}
        shapes["lm_head.weight"] = shapes["model.embed_tokens.weight"]
    # A model may also have been saved without its head, and so without this prefix.
    return {name.removeprefix(f"{model.base_model_prefix}."): shape for name, shape in shapes.items()} | shapes
