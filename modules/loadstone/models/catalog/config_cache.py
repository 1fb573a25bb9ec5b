"""Each layer's cache, from a transformers text config that has its defaults filled in."""

from dataclasses import replace

from loadstone.models.catalog.config_spellings import Config, layer_configs
from loadstone.models.catalog.entry import first_count
from loadstone.models.catalog.layer_cache import LayerCache, kda_state, ssm_state

_RECURRENT = ("linear_attention", "mamba", "conv")
_NO_CACHE = ("moe", "mlp")
# These name layers with a window, which llama.cpp runs as if they had none.
_WINDOWS_LOST_IN_LLAMA_CPP = ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "ministral", "dots1")


def config_cache(config: Config) -> tuple[LayerCache, ...]:
    """As transformers keeps it."""
    layers = [_layer(own, kind) for kind, own in layer_configs(config)]
    owners = len(layers) - first_count(config, "num_kv_shared_layers")
    return tuple(layer if number < owners else LayerCache() for number, layer in enumerate(layers))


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
    keys += first_count(config, "index_head_dim")  # of sparse attention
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
