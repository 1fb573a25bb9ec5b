"""How a transformers checkpoint's config and tensors become a GGUF model's.

A mapping is all or nothing. Whatever it does not understand raises `UnmappableError`, so that the caller can use
torch and never runs a model that is silently wrong.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadstone.errors import BadFileError, LoadstoneError
from loadstone.formats.tensors import FLOAT_TYPES, TensorInfo
from loadstone.units import format_names

# Keys that do not change what the model computes.
_INERT_KEYS = {
    "_name_or_path", "_attn_implementation_autoset", "_from_model_config", "architectures", "attention_dropout",
    "bos_token_id", "dtype", "eos_token_id", "initializer_range", "is_llama_config", "max_length",
    "max_sequence_length", "model_type", "pad_token_id", "pretraining_tp", "torch_dtype", "transformers.js_config",
    "transformers_version", "unsloth_fixed", "unsloth_version", "use_cache",
}  # fmt: skip
_SIZE_KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_READ_KEYS = {
    *_SIZE_KEYS, "attention_bias", "head_dim", "max_position_embeddings", "mlp_bias", "num_key_value_heads",
    "rms_norm_eps", "rope_parameters", "rope_scaling", "rope_theta", "tie_word_embeddings",
}  # fmt: skip
# Keys that are understood at one value only.
_FIXED_KEYS = {"hidden_act": "silu", "rope_interleaved": False, "sliding_window": None}


class UnmappableError(LoadstoneError):
    """The message completes the sentence "It cannot be repacked, because ..."."""


@dataclass(frozen=True)
class TensorRule:
    source: str
    target: str
    shape: tuple[int, ...]
    rotary_heads: int = 0

    def row_order(self) -> NDArray[np.intp] | None:
        """transformers rotates each head's two halves against each other; llama.cpp rotates neighbouring rows."""
        if not self.rotary_heads:
            return None
        return np.arange(self.shape[0]).reshape(self.rotary_heads, 2, -1).swapaxes(1, 2).reshape(-1)


@dataclass(frozen=True)
class GgufMapping:
    architecture: str
    metadata: dict[str, int | float | str]  # keys without the architecture's prefix
    rules: list[TensorRule]
    computed: dict[str, NDArray[np.float32]]


def map_checkpoint(config: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> GgufMapping:
    _check_config(config, len(tensors))
    try:
        mapping = _map_llama(config, "lm_head.weight" in tensors)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UnmappableError(f"its config.json has a missing or unusable value ({error})") from None
    _check_tensors(mapping.rules, tensors)
    return mapping


def _check_config(config: Mapping[str, Any], tensor_count: int) -> None:
    if config.get("model_type") not in ("llama", "mistral"):
        raise UnmappableError(f"there is no tested mapping for the {config.get('model_type')} architecture")
    if unknown := sorted(config.keys() - _INERT_KEYS - _READ_KEYS - _FIXED_KEYS.keys()):
        raise UnmappableError(f"its config.json has settings that the mapping does not know: {format_names(unknown)}")
    if config["model_type"] == "mistral" and "sliding_window" not in config:
        raise UnmappableError("it uses Mistral's default sliding window")
    for key, value in _FIXED_KEYS.items():
        if config.get(key, value) != value:
            raise UnmappableError(f"its config.json sets {key} to {config[key]}")
    for key in _SIZE_KEYS:
        if not isinstance(config.get(key), int) or config[key] <= 0:
            raise UnmappableError(f"its config.json gives no usable {key}")
    if config["num_hidden_layers"] > tensor_count:
        raise BadFileError("config.json claims more layers than the weights have tensors. Download the model again.")


def _map_llama(config: Mapping[str, Any], has_head: bool) -> GgufMapping:
    vocabulary, width, inner, layers, heads = (config[key] for key in _SIZE_KEYS)
    kv_heads = int(config.get("num_key_value_heads") or heads)
    head_size = int(config.get("head_dim") or width // heads)
    rope_metadata, computed = _map_rope(config, head_size)
    metadata: dict[str, int | float | str] = {
        "vocab_size": vocabulary,
        "context_length": int(config.get("max_position_embeddings", 2048)),
        "embedding_length": width,
        "feed_forward_length": inner,
        "block_count": layers,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": float(config.get("rms_norm_eps", 1e-6)),
        **rope_metadata,
    }
    attention_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    linears = (  # source, target, outputs, inputs, rotary heads, has a bias
        ("self_attn.q_proj", "attn_q", heads * head_size, width, heads, attention_bias),
        ("self_attn.k_proj", "attn_k", kv_heads * head_size, width, kv_heads, attention_bias),
        ("self_attn.v_proj", "attn_v", kv_heads * head_size, width, 0, attention_bias),
        ("self_attn.o_proj", "attn_output", width, heads * head_size, 0, attention_bias),
        ("mlp.gate_proj", "ffn_gate", inner, width, 0, mlp_bias),
        ("mlp.up_proj", "ffn_up", inner, width, 0, mlp_bias),
        ("mlp.down_proj", "ffn_down", width, inner, 0, mlp_bias),
    )
    rules = [TensorRule("model.embed_tokens.weight", "token_embd.weight", (vocabulary, width))]
    for layer in range(layers):
        old, new = f"model.layers.{layer}.", f"blk.{layer}."
        for source, target in (("input_layernorm", "attn_norm"), ("post_attention_layernorm", "ffn_norm")):
            rules.append(TensorRule(f"{old}{source}.weight", f"{new}{target}.weight", (width,)))
        for source, target, outputs, inputs, rotary, bias in linears:
            rules.append(TensorRule(f"{old}{source}.weight", f"{new}{target}.weight", (outputs, inputs), rotary))
            if bias:
                rules.append(TensorRule(f"{old}{source}.bias", f"{new}{target}.bias", (outputs,), rotary))
    rules.append(TensorRule("model.norm.weight", "output_norm.weight", (width,)))
    if has_head or not config.get("tie_word_embeddings", False):
        rules.append(TensorRule("lm_head.weight", "output.weight", (vocabulary, width)))
    return GgufMapping("llama", metadata, rules, computed)


def _map_rope(
    config: Mapping[str, Any], head_size: int
) -> tuple[dict[str, int | float | str], dict[str, NDArray[np.float32]]]:
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    base = float(rope.pop("rope_theta", config.get("rope_theta", 10000.0)))
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    metadata: dict[str, int | float | str] = {"rope.dimension_count": head_size, "rope.freq_base": base}
    computed = {}
    if kind == "linear":
        metadata |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(rope.pop("factor"))}
    elif kind == "llama3":
        # Slow rotations are slowed by `factor`, fast ones are kept, and those between are blended.
        factor, low, high = (rope.pop(key) for key in ("factor", "low_freq_factor", "high_freq_factor"))
        frequencies = base ** (-np.arange(0, head_size, 2) / head_size)
        turns = rope.pop("original_max_position_embeddings") * frequencies / (2 * math.pi)
        kept = np.clip((turns - low) / (high - low), 0, 1)
        computed["rope_freqs.weight"] = (1 / (kept + (1 - kept) / factor)).astype(np.float32)
    elif kind != "default":
        raise UnmappableError(f"there is no tested mapping for {kind} rope scaling")
    if rope:
        raise UnmappableError(f"its rope settings have keys that the mapping does not know: {format_names([*rope])}")
    return metadata, computed


def _check_tensors(rules: list[TensorRule], tensors: Mapping[str, TensorInfo]) -> None:
    # Old checkpoints store the rotary frequencies, which transformers computes anew too.
    surplus = tensors.keys() - {rule.source for rule in rules}
    if surplus := {name for name in surplus if not name.endswith("rotary_emb.inv_freq")}:
        raise UnmappableError(f"it has tensors that the mapping does not know: {format_names(sorted(surplus), 3)}")
    if missing := [rule.source for rule in rules if rule.source not in tensors]:
        raise BadFileError(f"The weights lack {format_names(missing, 3)}. Download the model again.")
    for rule in rules:
        found = tensors[rule.source]
        if found.shape != rule.shape:
            raise BadFileError(
                f"{rule.source} in {found.path.name} has shape {list(found.shape)}, but config.json calls for "
                f"{list(rule.shape)}. Use the config.json that came with these weights."
            )
        if found.dtype not in FLOAT_TYPES:
            raise UnmappableError(f"{rule.source} is stored as {found.dtype}")
