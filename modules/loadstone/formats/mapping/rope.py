"""Rotary position embeddings, and their scalings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadstone.formats.mapping.rules import Config, Metadata, UnmappableError

LONGROPE_LIMIT = "llama.cpp cannot change its rope factors as a text grows"


@dataclass
class Rope:
    metadata: Metadata
    computed: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    holds_up_to: tuple[int, str] | None = None


def rope_settings(config: Config) -> Mapping[str, Any]:
    old, new = config.get("rope_scaling"), config.get("rope_parameters")
    return dict(old or new or {})


def map_rope(settings: Mapping[str, Any], config: Config, head_size: int, base: float, kinds: tuple[str, ...]) -> Rope:
    """`kinds` are the scalings that have been tested for the architecture, and `base` is its default."""
    own = Config(settings, ())
    base = float(own.get("rope_theta", config.get("rope_theta", base)))
    kind = own.get("rope_type", own.get("type", "default"))
    share = own.get("partial_rotary_factor", config.get("partial_rotary_factor", 1))
    if kind not in ("default", *kinds):
        raise UnmappableError(f"there is no tested mapping for {kind} rope scaling in this architecture")
    if share != 1 and "partial" not in kinds:
        raise UnmappableError("it rotates only part of each head")
    size = int(head_size * share)
    rope = Rope({"rope.dimension_count": size, "rope.freq_base": base})
    if kind == "linear":
        rope.metadata |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(own.get("factor"))}
    elif kind == "dynamic":  # it sets in only past the model's own length, which no context here exceeds
        own.ignore("factor")
    elif kind == "llama3":
        rope.computed["rope_freqs.weight"] = _llama3_divisors(own, base, size)
    elif kind == "yarn":
        own.expect("beta_fast", 32, None)
        own.expect("beta_slow", 1, None)
        own.ignore("finetuned")
        original = own.size("original_max_position_embeddings", config.size("max_position_embeddings"))
        rope.metadata |= {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": float(own.get("factor")),
            "rope.scaling.original_context_length": original,
        }
    elif kind == "longrope":
        _add_longrope(rope, own, config, size)
    if kind != "llama3" and "longrope" in kinds:
        own.ignore("original_max_position_embeddings")
    own.finish()
    return rope


def _llama3_divisors(own: Config, base: float, size: int) -> NDArray[np.float32]:
    """Slow rotations are slowed by `factor`, fast ones are kept, and those between are blended."""
    factor, low, high = (float(own.get(key)) for key in ("factor", "low_freq_factor", "high_freq_factor"))
    turns = own.size("original_max_position_embeddings") * base ** (-np.arange(0, size, 2) / size) / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / factor), np.float32)


def _add_longrope(rope: Rope, own: Config, config: Config, size: int) -> None:
    original = config.size("original_max_position_embeddings", own.get("original_max_position_embeddings"))
    stretch = own.get("factor") or config.size("max_position_embeddings") / original
    strength = math.sqrt(1 + math.log(stretch) / math.log(original)) if stretch > 1 else 1
    own.ignore("long_factor")
    short = np.array(own.get("short_factor"), np.float32).reshape(size // 2)
    rope.metadata["rope.scaling.attn_factor"] = float(own.get("attention_factor") or strength)
    rope.computed = {"rope_factors_short.weight": short, "rope_factors_long.weight": short}
    rope.holds_up_to = original, LONGROPE_LIMIT
