"""Chooses torch's device, and has transformers build the model on it."""

from typing import TYPE_CHECKING, Any

import torch
import transformers.modeling_utils  # noqa: F401 (the slow part of transformers, which would otherwise come later)
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, GenerationConfig

from loadstone.errors import LoadError
from loadstone.files import read_object
from loadstone.formats.weights import load_torch_file
from loadstone.units import format_names

if TYPE_CHECKING:
    from loadstone.engine.recipes import TorchRecipe

_STANDARD_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def choose_device(recipe: "TorchRecipe") -> tuple[torch.device, str, tuple[str, ...]]:
    """The device, its name for people, and anything that they should know about the choice."""
    if recipe.device != "cpu":
        if torch.cuda.is_available():  # ROCm builds answer here too
            index = max(range(torch.cuda.device_count()), key=lambda index: torch.cuda.mem_get_info(index)[0])
            name = f"{torch.cuda.get_device_name(index)} ({'ROCm' if torch.version.hip else 'CUDA'})"
            return torch.device("cuda", index), name, ()
        if torch.backends.mps.is_available():
            return torch.device("mps"), "Apple GPU (MPS)", ()
    why = (
        f"PyTorch {torch.__version__} cannot use the {recipe.expected_gpu}. Update the driver, or install the "
        "PyTorch build for this card."
        if recipe.expected_gpu
        else "PyTorch finds no GPU here. Set device to auto or cpu."
    )
    if recipe.device == "gpu":
        raise LoadError(why)
    unplanned = recipe.device == "auto" and recipe.expected_gpu
    return torch.device("cpu"), "CPU", (f"It runs on the CPU, in {recipe.cpu_dtype}: {why}",) if unplanned else ()


def load_model(recipe: "TorchRecipe", device: torch.device) -> Any:
    try:
        model, outcome = _from_pretrained(recipe, device)
    except torch.OutOfMemoryError:
        raise LoadError(
            "The model does not fit in the GPU's memory. Use the llama.cpp loader, which can split it, "
            "or set device to cpu."
        ) from None
    # transformers fills such gaps with random numbers and carries on.
    if missing := sorted(outcome["missing_keys"]):
        raise LoadError(f"The weights lack {format_names(missing, 3)}. Download the model again.")
    if mismatched := sorted(key for key, *_ in outcome["mismatched_keys"]):
        raise LoadError(
            f"config.json calls for other shapes than the weights have ({format_names(mismatched, 3)}). "
            "Use the config.json that came with these weights."
        )
    unused = sorted(outcome["unexpected_keys"])
    return model.eval(), (f"config.json has no place for these tensors: {format_names(unused, 3)}.",) if unused else ()


def _from_pretrained(recipe: "TorchRecipe", device: torch.device) -> Any:
    options: dict[str, Any] = {
        "dtype": getattr(torch, recipe.cpu_dtype if device.type == "cpu" else recipe.dtype),
        "device_map": {"": device},
        "generation_config": GenerationConfig(),  # sampling is ours
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,  # reported by the caller, with names
    }
    stored = read_object(recipe.folder / "config.json")
    kind = stored.get("model_type")
    if recipe.trust_remote_code and "auto_map" in stored:
        return AutoModelForCausalLM.from_pretrained(recipe.folder, trust_remote_code=True, **options)
    if kind not in CONFIG_MAPPING or CONFIG_MAPPING[kind] not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise LoadError(
            "This model needs to run Python code from its own folder. If you trust its author, start Loadstone "
            "with --trust-remote-code."
            if "auto_map" in stored
            else f"transformers has no text generator for the model_type '{kind}' in config.json. Try a GGUF of it."
        )
    config = CONFIG_MAPPING[kind].from_dict(_without_code_choices(stored))
    if any((recipe.folder / name).is_file() for name in _STANDARD_NAMES):
        return AutoModelForCausalLM.from_pretrained(recipe.folder, config=config, trust_remote_code=False, **options)
    state = {name: tensor for path in recipe.files for name, tensor in load_torch_file(path).items()}
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(None, config=config, state_dict=state, **options)


def _without_code_choices(config: dict[str, Any]) -> dict[str, Any]:
    """A config can name kernels for transformers to fetch and run."""
    return {
        key: _without_code_choices(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if "_implementation" not in key and key != "auto_map"
    }
