"""Each layer's cache, from a transformers text config that has its defaults filled in."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from loadstone.models.catalog.entry import first_count
from loadstone.models.catalog.layer_cache import MOST_LAYERS, LayerCache, kda_state, ssm_state

Config = Mapping[str, Any]

_RECURRENT = ("linear_attention", "mamba", "conv")
_NO_CACHE = ("moe", "mlp")
_TYPE_OF_EVERY_LAYER = {"mamba": "mamba", "mamba2": "mamba", "falcon_mamba": "mamba", "falcon_h1": "hybrid"}
# These name layers with a window, which llama.cpp runs as if they had none.
_WINDOWS_LOST_IN_LLAMA_CPP = ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "ministral", "dots1")


def config_cache(config: Config) -> tuple[LayerCache, ...]:
    """As transformers keeps it."""
    types = _layer_types(config)
    own = len(types) - first_count(config, "num_kv_shared_layers")
    layers = (_layer(_config_of_layer(config, number), kind) for number, kind in enumerate(types))
    return tuple(layer if number < own else LayerCache() for number, layer in enumerate(layers))


def converted_cache(config: Config) -> tuple[LayerCache, ...]:
    """As llama.cpp will keep it, once the model is converted."""
    layers, kind = config_cache(config), config.get("model_type")
    if kind == "minicpm3":  # it does not use the latent form
        heads, values = first_count(config, "num_attention_heads"), first_count(config, "v_head_dim")
        keys = first_count(config, "qk_nope_head_dim") + first_count(config, "qk_rope_head_dim")
        return (LayerCache(heads * keys, heads * values),) * len(layers)
    if kind in _WINDOWS_LOST_IN_LLAMA_CPP or not config.get("layer_types"):
        return tuple(replace(layer, window=0) for layer in layers)
    return layers


def _layer_types(config: Config) -> list[str]:
    listed = config.get("layer_types") or config.get("layers_block_type")
    if isinstance(listed, list):
        return [str(kind) for kind in listed[:MOST_LAYERS]]
    numbers = range(min(first_count(config, "num_hidden_layers", "n_layer", "n_layers", "num_layers"), MOST_LAYERS))
    if period := first_count(config, "attn_layer_period"):  # Jamba's
        offset = first_count(config, "attn_layer_offset")
        return ["full_attention" if number % period == offset else "mamba" for number in numbers]
    if "attn_layer_indices" in config:  # Bamba's
        attending = indices if isinstance(indices := config["attn_layer_indices"], list) else []
        return ["full_attention" if number in attending else "mamba" for number in numbers]
    windowed = first_count(config, "sliding_window") and config.get("use_sliding_window") is not False
    usual = "sliding_attention" if windowed else "full_attention"
    return [_TYPE_OF_EVERY_LAYER.get(str(config.get("model_type")), usual)] * len(numbers)


def _config_of_layer(config: Config, number: int) -> Config:
    """The keys of per_layer_config are numbers, which may be padded with zeros."""
    overrides = config.get("per_layer_config")
    for key, own in overrides.items() if isinstance(overrides, dict) else ():
        if str(key).lstrip("0") == str(number).lstrip("0") and isinstance(own, dict):
            return {**config, **own}
    return config


def _layer(config: Config, kind: str) -> LayerCache:
    if kind in _NO_CACHE:
        return LayerCache()
    if kind in _RECURRENT:
        return LayerCache(state=_state(config))
    if latent := first_count(config, "kv_lora_rank"):
        keys, values = latent + first_count(config, "qk_rope_head_dim"), 0
    else:
        heads, head_dim = first_count(config, "num_key_value_heads") or _heads(config), _head_dim(config)
        keys, values = heads * head_dim, heads * (first_count(config, "v_head_dim") or head_dim)
    if kind == "indexed_attention":
        keys += first_count(config, "index_head_dim")
    window = 0
    if "sliding" in kind or kind == "chunked_attention":
        window = first_count(config, "sliding_window" if "sliding" in kind else "attention_chunk_size")
    return LayerCache(keys, values, window, _state(config) if kind.startswith("hybrid") else 0)


def _heads(config: Config) -> int:
    return first_count(config, "num_attention_heads", "n_head", "n_heads", "num_heads")


def _head_dim(config: Config) -> int:
    width = first_count(config, "hidden_size", "n_embd", "d_model")
    return first_count(config, "head_dim", "attention_head_dim") or width // (_heads(config) or 1)


def _state(config: Config) -> int:
    def count(*keys: str) -> int:
        return first_count(config, *keys)

    if length := count("conv_L_cache"):
        return count("hidden_size") * (length - 1)
    if heads := count("linear_num_value_heads"):
        inner, groups = heads * count("linear_value_head_dim"), count("linear_num_key_heads")
        return ssm_state(count("linear_conv_kernel_dim"), inner, count("linear_key_head_dim"), groups)
    if heads := count("linear_num_heads"):
        return kda_state(count("linear_conv_kernel_dim"), heads, count("linear_head_dim"))
    if state_size := count("mamba_d_state", "ssm_state_size", "state_size"):
        inner = count("mamba_d_ssm") or count("mamba_num_heads") * count("mamba_head_dim")
        inner = inner or count("mamba_expand", "expand") * count("hidden_size")
        groups = count("mamba_n_groups", "mamba_ngroups", "n_groups")
        return ssm_state(count("mamba_d_conv", "conv_kernel"), inner, state_size, groups)
    return _heads(config) * _head_dim(config) ** 2  # plain linear attention: a matrix for each head
