"""What a memory plan needs to know from a transformers text config."""

from collections.abc import Sequence
from dataclasses import replace

from loadstone.models.catalog.config_cache import config_cache, converted_cache
from loadstone.models.catalog.config_spellings import Config
from loadstone.models.catalog.entry import ModelEntry, Rope, first_count, share_used
from loadstone.models.catalog.layer_cache import LayerCache

_OWN_ROPE_FOR_WINDOWS = ("gemma3_text", "gemma3n_text", "olmo3")


def with_planning_facts(entry: ModelEntry, config: Config) -> ModelEntry:
    used = first_count(config, "num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
    experts = first_count(config, "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    converted = converted_cache(config)
    return replace(
        entry,
        cache=config_cache(config),
        converted_cache=converted,
        text_type=str(config.get("model_type")),
        experts_used=share_used(used, experts),
        rope=_rope(config, converted),
    )


def _rope(config: Config, layers: Sequence[LayerCache]) -> Rope:
    if config.get("position_embedding_type") == "nope" or config.get("alibi"):
        return None
    parameters = config.get("rope_scaling") or config.get("rope_parameters")
    kind = config.get("model_type")
    if not isinstance(parameters, dict):
        if "rope_theta" not in config and kind not in ("llama", *_OWN_ROPE_FOR_WINDOWS):  # these may leave it out
            return None
        parameters = {}
    if isinstance(parameters.get("full_attention"), dict):
        parameters = parameters["full_attention"]
    if parameters.get("rope_type", parameters.get("type")) not in (None, "default", "mrope"):
        return "scaled"
    # transformers and llama.cpp scale these differently.
    differs = any(layer.is_latent or (layer.window and kind not in _OWN_ROPE_FOR_WINDOWS) for layer in layers)
    return "unscalable" if differs else "plain"
