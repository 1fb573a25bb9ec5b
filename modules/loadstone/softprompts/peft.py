"""PEFT's prompt-tuning adapters: a config and one tensor."""

import json
from collections.abc import Callable

from safetensors.numpy import save

from loadstone.errors import BadFileError
from loadstone.files import decode_text, parse_object
from loadstone.formats.small_arrays import read_pickled, read_safetensors
from loadstone.softprompts.soft_prompt import SoftPrompt, checked_embeds

CONFIG, WEIGHTS, OLD_WEIGHTS = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
TENSOR = "prompt_embeddings"
_INPUT_EMBEDS = ("PROMPT_TUNING", "P_TUNING")  # P-tuning saves what its encoder gave


def read_peft(name: str, place: str, read: Callable[[str], bytes | None], member_limit: int) -> SoftPrompt:
    """`read` gives a file of the folder or zip that is named `place`."""
    where = f"{CONFIG} in {place}"
    config = parse_object(decode_text(read(CONFIG) or b"", where), where)
    if (kind := str(config.get("peft_type")).upper()) not in _INPUT_EMBEDS:
        cure = "Put it in the LoRA folder." if kind == "LORA" else "Use one of PROMPT_TUNING."
        raise BadFileError(f"{place} is a PEFT adapter of type {kind}, which is not a soft prompt. {cure}")
    if config.get("num_transformer_submodules") not in (1, "1", None):
        raise BadFileError(f"{place} was trained for a model with an encoder, such as T5. Use one for CAUSAL_LM.")
    if (data := read(WEIGHTS)) is not None:
        tensors = read_safetensors(data, where := f"{WEIGHTS} in {place}")
    elif (data := read(OLD_WEIGHTS)) is not None:
        tensors = read_pickled(data, where := f"{OLD_WEIGHTS} in {place}", member_limit)
    else:
        raise BadFileError(f"{place} has {CONFIG} but no {WEIGHTS}. Give both.")
    if [*tensors] != [TENSOR]:
        raise BadFileError(f"{where} must hold {TENSOR} alone, and holds {', '.join(tensors) or 'nothing'}.")
    base = config.get("base_model_name_or_path")
    return SoftPrompt(name, checked_embeds(tensors[TENSOR], where), base_models=(str(base),) if base else ())


def peft_files(prompt: SoftPrompt) -> dict[str, bytes]:
    """PEFT fills in the model's layer and head counts as it loads."""
    count, hidden_size = prompt.prompt_embeds.shape
    config = {
        "peft_type": "PROMPT_TUNING",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": next(iter(prompt.base_models), None),
        "inference_mode": True,
        "num_virtual_tokens": count,
        "token_dim": hidden_size,
        "num_transformer_submodules": 1,
        "prompt_tuning_init": "RANDOM",
    }
    return {
        CONFIG: json.dumps(config, indent=2).encode(),
        WEIGHTS: save({TENSOR: prompt.prompt_embeds}, {"format": "pt"}),
    }
