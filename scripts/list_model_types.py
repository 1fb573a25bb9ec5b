"""Writes formats/model_types.json from the installed transformers and llama.cpp. Run it after an upgrade of either.

    PYTHONPATH=modules python scripts/list_model_types.py

The web process reads configs with this table, because transformers' own config classes import PyTorch.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any

import transformers
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

from loadstone.converter.library import import_converter

TABLE = Path(__file__).resolve().parents[1] / "modules/loadstone/formats/model_types.json"


def describe(model_type: str) -> dict[str, Any]:
    kind = CONFIG_MAPPING[model_type]
    fields = {field.name: field.default for field in dataclasses.fields(kind)}
    defaults = {key: value for key, value in fields.items() if isinstance(value, int) and "token" not in key}
    defaults.pop("use_cache", None)
    for key in ("return_dict", "output_hidden_states", "chunk_size_feed_forward", "is_encoder_decoder"):
        defaults.pop(key, None)
    try:
        config = kind()
    except Exception:  # some cannot be built without arguments, or without another library
        return {"defaults": defaults}
    if text := getattr(config, "text_config", None):
        return {"text_type": text.model_type}
    layers = [*(config.to_dict().get("layer_types") or ())]
    period = next((n for n in range(1, len(layers)) if layers[n:] == layers[:-n]), len(layers))
    return {"defaults": defaults} | ({"layer_types": layers[:period]} if set(layers) - {"full_attention"} else {})


def model_types() -> dict[str, Any]:
    generators = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    types = {name: describe(name) for name in {*generators, *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}}
    nested = {one["text_type"] for one in types.values() if "text_type" in one}
    types |= {name: describe(name) for name in nested if name in CONFIG_MAPPING}
    for name, generator in generators.items():
        types[name]["generator"] = generator
    return dict(sorted(types.items()))


if __name__ == "__main__":
    converter = json.dumps(sorted(import_converter().TEXT_MODEL_MAP))
    rows = ",\n".join(f"{json.dumps(name)}: {json.dumps(one)}" for name, one in model_types().items())
    head = f'"transformers": "{transformers.__version__}",\n"converter": {converter}'
    TABLE.write_text(f'{{{head},\n"types": {{\n{rows}\n}}}}\n')
