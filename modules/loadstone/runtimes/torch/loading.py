"""Chooses torch's device, and has transformers build the model on it."""

import copy
import logging
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
import transformers.modeling_utils  # noqa: F401 (the slow part of transformers, which would otherwise come later)
from transformers import BitsAndBytesConfig, GenerationConfig

from loadstone.errors import LoadError
from loadstone.extension import ModelFiles
from loadstone.extension.script import Script, ScriptLoadError, describe, extension_in, import_script
from loadstone.formats.extents import Extent, locate
from loadstone.formats.text_part import is_beside_text
from loadstone.formats.weight_files import reads_in_place
from loadstone.formats.weights import load_torch_file
from loadstone.runtimes.configs import TorchConfig
from loadstone.runtimes.placement import Place
from loadstone.runtimes.torch.files import Deferred, map_tensor, read_tensor
from loadstone.runtimes.torch.model_classes import choose_class
from loadstone.runtimes.torch.modules import device_map, parameter_blocks
from loadstone.runtimes.torch.packed import load_packed
from loadstone.runtimes.torch.rope_scaling import scale_rope
from loadstone.runtimes.torch.scaled_floats import DeferredScaled, ScaledWeights
from loadstone.tasks import Report
from loadstone.units import format_names


class DeviceWish(Protocol):
    @property
    def device(self) -> str: ...
    @property
    def expected_gpu(self) -> str | None: ...
    @property
    def cpu_dtype(self) -> str: ...


def choose_device(runtime_config: DeviceWish, planned: Place = "cpu") -> tuple[torch.device, str, tuple[str, ...]]:
    """The device, its name for people, and anything that they should know about the choice."""
    if runtime_config.device != "cpu":
        if torch.cuda.is_available():  # ROCm builds answer here too
            index = planned
            if not isinstance(index, int) or index >= torch.cuda.device_count():
                index = max(range(torch.cuda.device_count()), key=lambda index: torch.cuda.mem_get_info(index)[0])
            name = f"{torch.cuda.get_device_name(index)} ({'ROCm' if torch.version.hip else 'CUDA'})"
            return torch.device("cuda", index), name, ()
        if torch.backends.mps.is_available():
            return torch.device("mps"), "Apple GPU (MPS)", ()
    why = (
        f"PyTorch {torch.__version__} cannot use the {runtime_config.expected_gpu}. Update the driver, or install the "
        "PyTorch build for this card."
        if runtime_config.expected_gpu
        else "PyTorch finds no GPU here. Set device to auto or cpu."
    )
    if runtime_config.device == "gpu":
        raise LoadError(why)
    unplanned = runtime_config.device == "auto" and runtime_config.expected_gpu
    return (
        torch.device("cpu"),
        "CPU",
        (f"It runs on the CPU, in {runtime_config.cpu_dtype}: {why}",) if unplanned else (),
    )


def load_model(
    runtime_config: TorchConfig, device: torch.device, dtype: torch.dtype, report: Report, *, whole: bool = False
) -> tuple[Any, tuple[str, ...]]:
    if runtime_config.custom:
        return _from_extension(*runtime_config.custom, ModelFiles(runtime_config.folder, str(device), dtype)), ()
    builder, notes = Builder(runtime_config, dtype, whole=whole), tuple[str, ...]()
    places = _places(runtime_config, builder, device)
    if runtime_config.checkpoint.packed:
        build = partial(builder.build, "cpu")
        needed = replace(runtime_config, checkpoint=builder.checkpoint)
        model, unused, notes = load_packed(needed, builder.skeleton(), build, device, places, dtype, report)
    elif places:
        # Given the folder, accelerate reads blocks on disk from the model's own files. Otherwise it copies them.
        state = (
            None
            if "disk" in places.values() and reads_in_place(runtime_config.entry_file, runtime_config.folder)
            else builder.state()
        )
        model, unused = builder.build(device_map(builder.skeleton(), places, device), state)
        for parameter in model.parameters() if state is None else ():
            if parameter.is_cpu:  # it is only mapped so far
                parameter.data.flatten()[::1024].sum()
    else:
        model, unused = builder.build(device, builder.state())
    return model.eval(), notes + builder.notes_on(unused)


def _from_extension(script: Script, loader: str, files: ModelFiles) -> Any:
    try:
        return extension_in(import_script(script)).hooks.loaders[loader].load(files).eval()
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise ScriptLoadError(f"The extension {script.name} failed in its loader: {describe(error)}") from None


def _places(runtime_config: TorchConfig, builder: "Builder", device: torch.device) -> dict[str, Place]:
    """Each block's, by its path. Empty if all is on one device."""
    if not (planned := runtime_config.placement.blocks):
        return {}
    if device.type == "cpu":  # as planned, or because the GPU turned out to be unusable
        planned = tuple(place if place == "disk" else "cpu" for place in planned)
    # The files may hold blocks that the model does not use, such as those for drafting tokens.
    return {path: planned[min(at, len(planned) - 1)] for at, path in enumerate(parameter_blocks(builder.skeleton()))}


class Builder:
    def __init__(self, runtime_config: TorchConfig, dtype: torch.dtype, *, whole: bool = False) -> None:
        """Unless it is to be `whole`, a vision model is built without its encoders."""
        # bitsandbytes says the same thing at every matrix product: that it casts the input.
        logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module="bitsandbytes")
        self._runtime_config, self._dtype = runtime_config, dtype
        chosen = choose_class(runtime_config, whole=whole)
        self._class, self._config, self._renames = chosen.kind, chosen.config, chosen.renames
        if runtime_config.rope_scaling:
            scale_rope(self._config.get_text_config(), runtime_config.rope_scaling)
        stored = runtime_config.checkpoint
        self.checkpoint = replace(
            stored,
            tensors={name: info for name, info in stored.tensors.items() if self._needs(name)},
            packed={name: layer for name, layer in stored.packed.items() if self._needs(name)},
        )

    def skeleton(self) -> Any:
        with torch.device("meta"):
            return self._class(copy.deepcopy(self._config))

    def state(self, read: Callable[[Extent], torch.Tensor] = read_tensor) -> dict[str, Any]:
        """Each tensor is read when its turn comes. A mapped file would stay in memory beside what is made of it."""
        tensors = self.checkpoint.tensors
        extents = locate(tensors)
        others = dict.fromkeys(info.path for name, info in tensors.items() if name not in extents)
        state = {name: tensor for path in others for name, tensor in load_torch_file(path).items()}
        state |= {name: Deferred(read, extent) for name, extent in extents.items()}
        if not self.checkpoint.scaled:
            return state
        scaled = ScaledWeights(
            self.checkpoint, lambda name: map_tensor(extents[name]) if name in extents else state[name]
        )
        return {
            name: DeferredScaled(scaled, name, self._dtype) if scaled.is_scaled(name) else state[name]
            for name in scaled.shapes
        }

    def build(self, where: object, state: object) -> tuple[Any, set[str]]:
        """On a device or a device map. Also returns the names that the model had no place for."""
        runtime_config = self._runtime_config
        options: dict[str, Any] = {} if state is None else {"state_dict": state}
        if self._renames:
            options["key_mapping"] = dict(self._renames)
        if runtime_config.bitsandbytes:
            options["quantization_config"] = BitsAndBytesConfig(
                **runtime_config.bitsandbytes, bnb_4bit_compute_dtype=self._dtype,
                llm_int8_enable_fp32_cpu_offload=isinstance(where, dict),  # blocks off the GPU stay floats
            )  # fmt: skip
        model, outcome = self._class.from_pretrained(
            runtime_config.folder if state is None else None,
            config=self._config,
            dtype=self._dtype,
            device_map=where if isinstance(where, dict) else {"": where},
            offload_folder=runtime_config.scratch,
            generation_config=GenerationConfig(),  # sampling is ours
            use_kernels=False,  # on a GPU it would otherwise look for code to fetch from the hub
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # reported below, with names
            **options,
        )
        # transformers fills such gaps with random numbers and carries on.
        if missing := sorted(outcome["missing_keys"]):
            raise LoadError(f"{runtime_config.checkpoint.lacks(missing)} Download the model again.")
        if mismatched := sorted(key for key, *_ in outcome["mismatched_keys"]):
            raise LoadError(
                f"config.json calls for other shapes than {runtime_config.entry_file.name} has "
                f"({format_names(mismatched, 3)}). Use the config.json that came with these weights."
            )
        return model, set(filter(self._needs, outcome["unexpected_keys"]))

    def notes_on(self, unused: set[str]) -> tuple[str, ...]:
        surplus = f"config.json has no place for these tensors: {format_names(sorted(unused), 3)}."
        if unused and self._runtime_config.strict:
            raise LoadError(f"{surplus} Use the config.json, or the base model, that goes with these weights.")
        return (surplus,) if unused else ()

    def _needs(self, name: str) -> bool:
        return not (self._renames and is_beside_text(name))
