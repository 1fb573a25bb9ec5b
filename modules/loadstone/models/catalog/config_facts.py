"""What a memory plan needs to know from a transformers text config."""

from dataclasses import replace

from loadstone.models.catalog.config_cache import Config, config_cache, converted_cache
from loadstone.models.catalog.entry import ModelEntry, Rope, first_count, share_used


def with_planning_facts(entry: ModelEntry, config: Config) -> ModelEntry:
    used = first_count(config, "num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
    experts = first_count(config, "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    return replace(
        entry,
        cache=config_cache(config),
        converted_cache=converted_cache(config),
        experts_used=share_used(used, experts),
        rope=_rope(config),
    )


def _rope(config: Config) -> Rope:
    if config.get("position_embedding_type") == "nope" or config.get("alibi"):
        return None
    parameters = config.get("rope_scaling") or config.get("rope_parameters")
    if not isinstance(parameters, dict):
        return "plain" if "rope_theta" in config else None
    if isinstance(parameters.get("full_attention"), dict):
        parameters = parameters["full_attention"]
    return "plain" if parameters.get("rope_type", parameters.get("type")) in (None, "default", "mrope") else "scaled"
