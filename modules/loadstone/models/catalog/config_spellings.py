"""Keys that published configs use for their layers, and that transformers rewrites as it reads them."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from loadstone.models.catalog.entry import first_count
from loadstone.models.catalog.layer_cache import MOST_LAYERS

Config = Mapping[str, Any]

_INDEX = re.compile("[0-9]{1,4}")
_FULL, _LINEAR = "full_attention", "linear_attention"
_NEMOTRON_LAYERS = {"M": _LINEAR, "*": _FULL}
_KIMI_KEYS = {
    "head_dim": "linear_head_dim",
    "num_heads": "linear_num_heads",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
}
_TYPE_OF_EVERY_LAYER = {"mamba": _LINEAR, "mamba2": _LINEAR, "falcon_mamba": _LINEAR, "falcon_h1": "hybrid"}


def layer_configs(config: Config) -> list[tuple[str, Config]]:
    """Each layer's type, and the config as it holds for that layer."""
    if isinstance(linear := config.get("linear_attn_config"), dict):
        config = {**config, **{new: linear[old] for old, new in _KIMI_KEYS.items() if old in linear}}
    if config.get("new_decoder_architecture"):  # Falcon's
        config = {**config, "num_key_value_heads": config.get("num_kv_heads")}
    elif config.get("multi_query"):
        config = {**config, "num_key_value_heads": 1}
    types = _layer_types(config)[:MOST_LAYERS]
    overrides = _overrides(config, types)
    return [(kind, {**config, **overrides.get(number, {})}) for number, kind in enumerate(types)]


def _layer_types(config: Config) -> list[str]:
    if isinstance(listed := config.get("layer_types") or config.get("layers_block_type"), list):
        return [str(kind) for kind in listed]
    if isinstance(pattern := config.get("hybrid_override_pattern"), str):
        return [_NEMOTRON_LAYERS.get(letter, "mlp") for letter in pattern]
    numbers = range(min(first_count(config, "num_hidden_layers", "n_layer", "n_layers", "num_layers"), MOST_LAYERS))
    if attends := _attention_among_recurrent(config):
        return [_FULL if attends(number) else _LINEAR for number in numbers]
    windowed = first_count(config, "sliding_window") and config.get("use_sliding_window") is not False
    usual = "sliding_attention" if windowed else _FULL
    return [_TYPE_OF_EVERY_LAYER.get(str(config.get("model_type")), usual)] * len(numbers)


def _attention_among_recurrent(config: Config) -> Callable[[int], bool] | None:
    if period := first_count(config, "attn_layer_period"):  # Jamba's
        return lambda number: number % period == first_count(config, "attn_layer_offset")
    if isinstance(indices := config.get("full_attn_idxs") or config.get("attn_layer_indices"), list):  # LFM2, Bamba
        return lambda number: number in indices
    linear = config.get("linear_attn_config")
    if isinstance(linear, dict) and isinstance(from_one := linear.get("full_attn_layers"), list):  # Kimi Linear
        return lambda number: number + 1 in from_one
    return None


def _overrides(config: Config, types: list[str]) -> dict[int, Config]:
    if isinstance(listed := config.get("per_layer_config"), dict):
        return {int(key): own for key, own in listed.items() if _INDEX.fullmatch(str(key)) and isinstance(own, dict)}
    if not str(config.get("model_type")).startswith("gemma4"):
        return {}
    full = {"head_dim": config.get("global_head_dim", 512)}
    if config.get("attention_k_eq_v", True) and config.get("num_global_key_value_heads"):
        full["num_key_value_heads"] = config["num_global_key_value_heads"]
    return {number: full for number, kind in enumerate(types) if kind == _FULL}
