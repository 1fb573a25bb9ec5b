"""Chooses torch's device, and has transformers build the model on it."""

import copy
import logging
import warnings
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import torch
import transformers.modeling_utils  # noqa: F401 (the slow part of transformers, which would otherwise come later)
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, BitsAndBytesConfig, GenerationConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from loadstone.engine.runtimes.torch_packed import load_packed
from loadstone.errors import LoadError
from loadstone.formats.weights import load_torch_file
from loadstone.tasks import Report
from loadstone.units import format_names

if TYPE_CHECKING:
    from loadstone.engine.recipes import TorchRecipe

_STANDARD_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class DeviceWish(Protocol):
    @property
    def device(self) -> str: ...
    @property
    def expected_gpu(self) -> str | None: ...
    @property
    def cpu_dtype(self) -> str: ...


def choose_device(recipe: DeviceWish) -> tuple[torch.device, str, tuple[str, ...]]:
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


def load_model(
    recipe: "TorchRecipe", device: torch.device, dtype: torch.dtype, report: Report
) -> tuple[Any, tuple[str, ...]]:
    # bitsandbytes says the same thing at every matrix product: that it casts the input.
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="bitsandbytes")
    model_class, config = _class_and_config(recipe)
    build = partial(_from_pretrained, recipe, model_class, config, dtype)
    notes: tuple[str, ...] = ()
    try:
        if recipe.checkpoint.packed:
            with torch.device("meta"):
                skeleton = model_class(copy.deepcopy(config))
            model, unused, notes = load_packed(recipe, skeleton, partial(build, "cpu"), device, dtype, report)
        else:
            model, unused = build(device, _state_unless_standard(recipe))
    except torch.OutOfMemoryError:
        raise LoadError(
            "The model does not fit in the GPU's memory. Use the llama.cpp loader, which can split it, "
            "or set device to cpu."
        ) from None
    if unused:
        surplus = f"config.json has no place for these tensors: {format_names(sorted(unused), 3)}."
        if recipe.strict:
            raise LoadError(f"{surplus} Use the config.json, or the base model, that goes with these weights.")
        notes += (surplus,)
    return model.eval(), notes


def _class_and_config(recipe: "TorchRecipe") -> tuple[Any, Any]:
    stored = recipe.checkpoint.config
    kind, own_code = stored.get("model_type"), stored.get("auto_map") or {}
    config_class = CONFIG_MAPPING[kind] if kind in CONFIG_MAPPING else None  # noqa: SIM401 (its `get` finds nothing)
    if recipe.trust_remote_code and "AutoModelForCausalLM" in own_code:
        model_class = get_class_from_dynamic_module(own_code["AutoModelForCausalLM"], recipe.folder)
        if "AutoConfig" in own_code:
            config_class = get_class_from_dynamic_module(own_code["AutoConfig"], recipe.folder)
        return model_class, (config_class or model_class.config_class).from_dict(dict(stored))
    if config_class is None or config_class not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise LoadError(
            "This model needs to run Python code from its own folder. If you trust its author, start Loadstone "
            "with --trust-remote-code."
            if own_code
            else f"transformers has no text generator for the model_type '{kind}' in config.json. Try a GGUF of it."
        )
    config, model_class = (
        config_class.from_dict(_without_code_choices(stored)),
        MODEL_FOR_CAUSAL_LM_MAPPING[config_class],
    )
    # Some models with vision are run by a class for their text part alone.
    is_text_part = model_class.config_class is config.sub_configs.get("text_config")
    return model_class, config.get_text_config() if is_text_part else config


def _state_unless_standard(recipe: "TorchRecipe") -> dict[str, torch.Tensor] | None:
    """None if transformers will find the same files by itself."""
    if recipe.entry_file.parent == recipe.folder and recipe.entry_file.name in _STANDARD_NAMES:
        return None
    files = dict.fromkeys(info.path for info in recipe.checkpoint.tensors.values())
    return {name: tensor for path in files for name, tensor in load_torch_file(path).items()}


def _from_pretrained(
    recipe: "TorchRecipe", model_class: Any, config: Any, dtype: torch.dtype, device: object, state: object
) -> tuple[Any, set[str]]:
    options: dict[str, Any] = {} if state is None else {"state_dict": state}
    if recipe.bitsandbytes:
        options["quantization_config"] = BitsAndBytesConfig(**recipe.bitsandbytes, bnb_4bit_compute_dtype=dtype)
    model, outcome = model_class.from_pretrained(
        recipe.folder if state is None else None,
        config=config,
        dtype=dtype,
        device_map={"": device},
        generation_config=GenerationConfig(),  # sampling is ours
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # reported below, with names
        **options,
    )
    # transformers fills such gaps with random numbers and carries on.
    if missing := sorted(outcome["missing_keys"]):
        raise LoadError(f"{recipe.checkpoint.lacks(missing)} Download the model again.")
    if mismatched := sorted(key for key, *_ in outcome["mismatched_keys"]):
        raise LoadError(
            f"config.json calls for other shapes than {recipe.entry_file.name} has ({format_names(mismatched, 3)}). "
            "Use the config.json that came with these weights."
        )
    return model, set(outcome["unexpected_keys"])


def _without_code_choices(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config can name kernels for transformers to fetch and run."""
    return {
        key: _without_code_choices(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if "_implementation" not in key and key != "auto_map"
    }
