"""Tells from a config.json alone that a model cannot be loaded, and why."""

from collections.abc import Collection, Mapping
from typing import Any

from loadstone.formats.model_types import can_generate
from loadstone.formats.packed.claims import OTHER_VERSION, Claim
from loadstone.formats.sentence_transformers import MODULES_FILE, task_of_config

_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_OTHER_METHODS = ("bitsandbytes", "fp8", "mxfp4")  # that are read, and are not packed layers


def why_unloadable(config: Mapping[str, Any], files: Collection[str] = ()) -> str | None:
    """Of a model that is yet to be downloaded, with these `files`. Code of its own can be allowed afterwards."""
    stated = config.get("quantization_config")
    claim = Claim("config.json", stated if isinstance(stated, dict) else {})
    if claim.method not in _OTHER_METHODS and claim.format != "float-quantized" and (what := claim.unsupported()):
        return f"config.json describes {what}, which Loadstone does not read. {OTHER_VERSION}"
    if MODULES_FILE in files or task_of_config(config):  # an embedding or rerank model
        return None
    return why_no_generator(config) or why_unsupported(config, trusts_code=True)


def why_unsupported(config: Mapping[str, Any], trusts_code: bool) -> str | None:
    """Why no built-in loader can run this type of model. An extension's may."""
    has_own_code = "AutoModelForCausalLM" in str(config.get("auto_map"))
    is_encoder = why_no_generator(config)  # nothing else that writes no text gets this far
    if not config or is_encoder or can_generate(config) or (has_own_code and trusts_code):
        return None
    if has_own_code:
        return (
            "This model needs to run Python code from its own folder. If you trust its author, start Loadstone "
            "with --trust-remote-code."
        )
    kind = str(config.get("model_type"))[:80]
    return f"transformers has no text generator for the model_type '{kind}' in config.json. Try a GGUF of it."


def why_no_generator(config: Mapping[str, Any]) -> str | None:
    kind = config.get("model_type", "unknown")
    if config.get("is_encoder_decoder"):
        return f"config.json describes an encoder-decoder model ({kind}). Choose a decoder-only language model."
    classes = config.get("architectures")
    generates = not isinstance(classes, list) or not classes or any(str(c).endswith(_GENERATORS) for c in classes)
    if generates or "AutoModelForCausalLM" in str(config.get("auto_map")):
        return None
    return f"config.json describes a model that does not write text ({kind}), embed or rerank. Choose one that does."
