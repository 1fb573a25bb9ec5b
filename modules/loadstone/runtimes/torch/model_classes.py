"""Chooses the transformers class that runs a checkpoint. Of most vision models, only the language model is built."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from loadstone.errors import LoadError
from loadstone.formats.text_part import TEXT_NAMES, WRAPPER_TYPES
from loadstone.runtimes.configs import TorchConfig


@dataclass(frozen=True)
class ModelClass:
    kind: Any
    config: Any
    renames: Mapping[str, str] = field(default_factory=dict)  # if it is the checkpoint's language model alone


def choose_class(runtime_config: TorchConfig, *, whole: bool) -> ModelClass:
    """`whole` keeps a vision model's encoders, for a copy that is to be saved."""
    checkpoint = runtime_config.checkpoint
    stored = _with_special_floats(checkpoint.config)
    if checkpoint.scaled:  # transformers is given floats
        del stored["quantization_config"]
    kind, own_code = stored.get("model_type"), stored.get("auto_map") or {}
    config_class = CONFIG_MAPPING[kind] if kind in CONFIG_MAPPING else None  # noqa: SIM401 (its `get` finds nothing)
    if runtime_config.trust_remote_code and "AutoModelForCausalLM" in own_code:
        model_class = get_class_from_dynamic_module(own_code["AutoModelForCausalLM"], runtime_config.folder)
        if "AutoConfig" in own_code:
            config_class = get_class_from_dynamic_module(own_code["AutoConfig"], runtime_config.folder)
        return ModelClass(model_class, (config_class or model_class.config_class).from_dict(dict(stored)))
    is_generator, sees = (
        config_class is not None and config_class in classes
        for classes in (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    )
    if config_class is None or not (is_generator or sees):
        raise LoadError(
            "This model needs to run Python code from its own folder. If you trust its author, start Loadstone "
            "with --trust-remote-code."
            if own_code
            else f"transformers has no text generator for the model_type '{kind}' in config.json. Try a GGUF of it."
        )
    config = config_class.from_dict(_without_code_choices(stored))
    text = config.get_text_config()
    # Saved bitsandbytes weights come with a list of the wrapper's own paths.
    if kind in WRAPPER_TYPES and type(text) in MODEL_FOR_CAUSAL_LM_MAPPING and not (whole or checkpoint.bitsandbytes):
        # The wrapper's config decides this, and often says so only by default.
        has_head = any("lm_head" in name.split(".") for name in checkpoint.tensors)
        is_tied = any(getattr(one, "tie_word_embeddings", False) for one in (config, text))
        text.tie_word_embeddings = is_tied and not has_head
        return ModelClass(MODEL_FOR_CAUSAL_LM_MAPPING[type(text)], text, TEXT_NAMES)
    if kind in WRAPPER_TYPES or not is_generator:
        return ModelClass(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[config_class], config)
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
    # For some, such as Llama 4, transformers itself names the class of the text part.
    return ModelClass(model_class, text if model_class.config_class is type(text) else config)


def _with_special_floats(value: Any) -> Any:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}, as in Mamba 2's time_step_limit."""
    if isinstance(value, list):
        return [_with_special_floats(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    if value.get("__float__") in ("Infinity", "-Infinity", "NaN"):
        return float(value["__float__"])
    return {key: _with_special_floats(item) for key, item in value.items()}


def _without_code_choices(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config can name kernels for transformers to fetch and run."""
    return {
        key: _without_code_choices(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if "_implementation" not in key and key != "auto_map"
    }
