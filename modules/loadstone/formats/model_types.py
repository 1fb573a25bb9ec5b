"""What transformers and llama.cpp's converter know of each model type, without importing either.

The table is written by scripts/list_model_types.py.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from loadstone.formats.text_part import WRAPPER_TYPES

_MOST_LAYERS = 1000
_FULL = "full_attention"


@cache
def _table() -> dict[str, Any]:
    return dict(json.loads(Path(__file__).with_suffix(".json").read_bytes()))


def _facts(config: Mapping[str, Any]) -> Mapping[str, Any]:
    types: dict[str, Mapping[str, Any]] = _table()["types"]
    return types.get(str(config.get("model_type")), {})


def stated_text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's part of a config.json, which a vision model nests. It names its own model_type."""
    usual = _facts(config).get("text_type")
    if isinstance(text := config.get("text_config"), dict):
        return {"model_type": usual, **text}
    return {**config, "model_type": usual} if usual else dict(config)


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """With the defaults of transformers' class: a nested config is saved without whatever equals them."""
    stated = stated_text_config(config)
    facts = _facts(stated)
    text = {**facts.get("defaults", {}), **stated}
    period, layers = facts.get("layer_types"), text.get("num_hidden_layers")
    if period and not text.get("layer_types") and isinstance(layers, int) and layers <= _MOST_LAYERS:
        interval = text.get("sliding_window_pattern") or text.get("full_attention_interval")
        if isinstance(interval, int) and 0 < interval <= _MOST_LAYERS:
            period = [period[0]] * (interval - 1) + [_FULL]
        text["layer_types"] = [period[layer % len(period)] for layer in range(layers)]
    return text


def generator_of(config: Mapping[str, Any]) -> str | None:
    """The name of transformers' class that writes text for this model type."""
    return _facts(config).get("generator")


def converter_architecture(config: Mapping[str, Any]) -> str | None:
    """The name under which llama.cpp's converter knows the language model. Only what transformers can check counts."""
    known, stated, facts = _table()["converter"], config.get("architectures"), _facts(config)
    whole = stated[0] if isinstance(stated, list) and stated and stated[0] in known else None
    # Other wrappers may change how their language model reads a text.
    if not facts or ("text_type" in facts and not whole and config["model_type"] not in WRAPPER_TYPES):
        return None
    alone = generator_of(stated_text_config(config))
    return alone if alone in known else whole


def can_generate(config: Mapping[str, Any]) -> bool:
    """Without code of the model's own."""
    if generator_of(config) or generator_of(stated_text_config(config)) or converter_architecture(config):
        return True
    return not _facts(config) and _has_other_transformers()


@cache
def _has_other_transformers() -> bool:
    """It may know types that the table does not."""
    with suppress(metadata.PackageNotFoundError):
        return bool(metadata.version("transformers") != _table()["transformers"])
    return False
