"""A config in the form that llama.cpp's converter expects, which is not always transformers' newest."""

from collections.abc import Mapping
from typing import Any

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
_NEMOTRON_SIGNS = {"linear_attention": "M", "full_attention": "*", "mlp": "-"}


def converter_hparams(config: Any, architecture: str, wrapper: Mapping[str, Any]) -> dict[str, Any]:
    """`config` is transformers' own, of the language model. `wrapper` is the config.json that it may be nested in."""
    hparams = {key: value for key, value in config.to_dict().items() if key != "per_layer_config" or value}
    hparams["architectures"], model_type = [architecture], config.model_type
    if "vision_config" in wrapper and architecture.endswith("ForConditionalGeneration"):
        hparams["vision_config"] = wrapper["vision_config"]
    # With this, Qwen3.5's projections stay apart, so that each keeps its own type and can take a LoRA.
    hparams["quantization_config"] = {"quant_method": None}
    if "num_nextn_predict_layers" in hparams:
        hparams["num_nextn_predict_layers"] = 0
    if any(hparams.get(key) == 0 for key in _EXPERT_COUNTS):
        hparams["num_experts_per_tok"] = 0
    if model_type == "granitemoehybrid":
        hparams["layer_types"] = [kind.removeprefix("full_") for kind in hparams["layer_types"]]
    if model_type == "nemotron_h" and "moe" not in hparams["layers_block_type"]:
        for key in ("num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"):  # they would make it a mixture
            del hparams[key]
        hparams["hybrid_override_pattern"] = "".join(_NEMOTRON_SIGNS[kind] for kind in hparams["layers_block_type"])
    if model_type in ("deepseek_v3", "glm4_moe_lite"):
        hparams["scoring_func"] = "sigmoid"  # transformers takes no other, and so need not say it
    rope = hparams.get("rope_parameters") or {}
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in rope:
            hparams[key] = rope[key]
    hparams.setdefault("rotary_pct", rope.get("partial_rotary_factor", 1))
    if model_type in ("glm4", "glm4_moe"):
        # llama.cpp takes embeddings for GLM only with M-RoPE, which on text is plain RoPE whatever its sections.
        head_size = hparams.get("head_dim") or hparams["hidden_size"] // hparams["num_attention_heads"]
        pairs = int(head_size * rope.get("partial_rotary_factor", 0.5)) // 2
        rope["mrope_section"] = [pairs - 1, 1, 0]
    return hparams
