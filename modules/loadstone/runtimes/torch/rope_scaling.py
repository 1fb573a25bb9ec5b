"""Writes the user's RoPE scaling into a transformers config."""

from typing import Any

from loadstone.errors import LoadError
from loadstone.runtimes.configs import RopeScaling


def scale_rope(config: Any, scaling: RopeScaling) -> None:
    """Where each type of layer has its own RoPE, sliding windows keep theirs: they look no further back than before."""
    if not (parameters := getattr(config, "rope_parameters", None)):
        raise LoadError("This model's code has no rope_parameters to scale. Set rope_scaling to off.")
    scaled = {"rope_type": scaling.kind, "factor": scaling.factor}
    if scaling.kind == "yarn":
        scaled["original_max_position_embeddings"] = scaling.original
    parameters.get("full_attention", parameters).update(scaled)
    config.max_position_embeddings = scaling.context_length
    if getattr(config, "head_dim", 0) is None:  # as Mixtral's is, which transformers' YaRN does not expect
        config.head_dim = config.hidden_size // config.num_attention_heads
