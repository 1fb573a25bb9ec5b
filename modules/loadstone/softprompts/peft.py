"""PEFT's prompt-tuning and prefix-tuning adapters: a config and one tensor."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from safetensors.numpy import save

from loadstone.engine.kv_prefix import KvShape
from loadstone.errors import BadFileError, LoadstoneError
from loadstone.files import decode_text, parse_object
from loadstone.formats.small_arrays import read_pickled, read_safetensors, safetensors_header
from loadstone.softprompts.about import OWN_KEY, about_json, described
from loadstone.softprompts.soft_prompt import FloatArray, SoftPrompt, check_in_range, checked_embeds

CONFIG, WEIGHTS, OLD_WEIGHTS = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
TENSOR = "prompt_embeddings"
_INPUT_EMBEDS = ("PROMPT_TUNING", "P_TUNING")  # P-tuning saves what its encoder gave
_DEEP = ("PREFIX_TUNING", "CARTRIDGE")


def read_peft(name: str, place: str, read: Callable[[str], bytes | None], member_limit: int) -> SoftPrompt:
    """`read` gives a file of the folder or zip that is named `place`."""
    config = _config(read(CONFIG), place)
    if (kind := str(config.get("peft_type")).upper()) not in (*_INPUT_EMBEDS, *_DEEP):
        cure = "Put it in the LoRA folder." if kind == "LORA" else "Use one of PROMPT_TUNING or PREFIX_TUNING."
        raise BadFileError(f"{place} is a PEFT adapter of type {kind}, which is not a soft prompt. {cure}")
    if config.get("num_transformer_submodules") not in (1, "1", None):
        raise BadFileError(f"{place} was trained for a model with an encoder, such as T5. Use one for CAUSAL_LM.")
    about = ""
    if (data := read(WEIGHTS)) is not None:
        tensors = read_safetensors(data, where := f"{WEIGHTS} in {place}")
        about = (safetensors_header(data).get("__metadata__") or {}).get(OWN_KEY, "")
    elif (data := read(OLD_WEIGHTS)) is not None:
        tensors = read_pickled(data, where := f"{OLD_WEIGHTS} in {place}", member_limit)
    else:
        raise BadFileError(f"{place} has {CONFIG} but no {WEIGHTS}. Give both.")
    if [*tensors] != [TENSOR]:
        raise BadFileError(f"{where} must hold {TENSOR} alone, and holds {', '.join(tensors) or 'nothing'}.")
    rows = checked_embeds(tensors[TENSOR], where)
    if kind in _DEEP:
        check_in_range(rows, where)
    return _prompt(name, place, config, rows, about)


def is_deep(config_file: bytes | None) -> bool:
    return str(_config(config_file, "").get("peft_type")).upper() in _DEEP


def outline(name: str, place: str, config_file: bytes | None, start: bytes) -> SoftPrompt | None:
    """A deep prefix from the `start` of its weights, if that tells enough. Its values take no memory, and are NaN."""
    try:
        header = safetensors_header(start)
        slots, width = header[TENSOR]["shape"]
        rows = np.broadcast_to(np.float32("nan"), (slots, width))
        about = str(header.get("__metadata__", {}).get(OWN_KEY, ""))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
    return _prompt(name, place, _config(config_file, place), rows, about)


def _config(data: bytes | None, place: str) -> dict[str, Any]:
    where = f"{CONFIG} in {place}"
    return parse_object(decode_text(data or b"", where), where)


def _prompt(name: str, place: str, config: Mapping[str, Any], rows: FloatArray, about: str) -> SoftPrompt:
    base = config.get("base_model_name_or_path")
    shape = _kv_shape(config, rows.shape[1], place) if str(config.get("peft_type")).upper() in _DEEP else None
    prompt = SoftPrompt(name, rows, base_models=(str(base),) if base else (), kv_shape=shape)
    return described(prompt, about, f"The metadata of {WEIGHTS} in {place}")


def _kv_shape(config: Mapping[str, Any], width: int, place: str) -> KvShape:
    layers, heads, size = (config.get(key) for key in ("num_layers", "num_attention_heads", "token_dim"))
    if isinstance(layers, int) and isinstance(heads, int) and isinstance(size, int) and min(layers, heads) > 0:
        shape = KvShape(layers, heads, size // heads)
        if shape.width == width:
            return shape
    raise BadFileError(
        f"num_layers, num_attention_heads and token_dim in the {CONFIG} of {place} do not describe its slots of "
        f"{width:,} numbers. Use the {CONFIG} that was saved with it."
    )


def suggested_name(config_file: bytes) -> str:
    """An adapter's files are always called the same, so it is named for its model and its size."""
    try:
        config = parse_object(decode_text(config_file, CONFIG), CONFIG)
    except BadFileError:
        config = {}  # reading it will say what is wrong
    base = str(config.get("base_model_name_or_path") or "").replace("\\", "/").split("/snapshots/")[0]
    model, count = base.rstrip("/").rpartition("/")[2].rpartition("--")[2], config.get("num_virtual_tokens")
    return f"{model or 'PEFT'}-{f'{count}-vectors' if isinstance(count, int) else 'adapter'}"


def peft_files(prompt: SoftPrompt) -> dict[str, bytes]:
    """PEFT fills in the model's layer and head counts as it loads."""
    if prompt.is_control_vector:
        raise LoadstoneError(f"{prompt.name} is a control vector, which PEFT does not have. Export it as GGUF.")
    count, hidden_size = prompt.prompt_embeds.shape
    config = {
        "peft_type": "PROMPT_TUNING",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": next(iter(prompt.base_models), None),
        "inference_mode": True,
        "num_virtual_tokens": count,
        "token_dim": hidden_size,
        "num_transformer_submodules": 1,
    }
    if shape := prompt.kv_shape:
        config |= {"peft_type": "PREFIX_TUNING", "num_layers": shape.layers, "num_attention_heads": shape.heads}
        config["token_dim"] = shape.heads * shape.head_dim
    else:
        config["prompt_tuning_init"] = "RANDOM"
    metadata = {"format": "pt", OWN_KEY: about_json(prompt)}
    return {
        CONFIG: json.dumps(config, indent=2).encode(),
        # PEFT warns of a key in its config that it does not know, and passes over those here.
        WEIGHTS: save({TENSOR: np.ascontiguousarray(prompt.prompt_embeds, "<f4")}, metadata),
    }
