"""Builds a model whose blocks hold no weights, only where to find them. It takes the memory of one tensor at a time."""

import mmap
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from loadstone.formats.extents import Extent
from loadstone.runtimes.torch.files import allow_many_mappings, map_extent, read_tensor, view_of, write_tensor
from loadstone.runtimes.torch.loading import Builder
from loadstone.runtimes.torch.modules import parameter_blocks
from loadstone.tasks import Report


@dataclass(frozen=True)
class MetaModel:
    model: Any
    blocks: dict[str, dict[str, Extent]]  # each block's path, and its parameters by their paths in the model
    converted: Path  # holds those that the model's own files do not, if there are any
    notes: tuple[str, ...]


def load_on_meta(builder: Builder, scratch: Path, report: Report) -> MetaModel:
    """transformers renames, fuses and casts as it always does. A tensor that it changed is written to `scratch`."""
    allow_many_mappings()
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # or its threads would read every tensor ahead
    skeleton = builder.skeleton()
    blocks = parameter_blocks(skeleton)
    names = [name for own in blocks.values() for name in own]
    kinds, converted = {_kind(skeleton, name) for name in names}, scratch / "converted"
    emptier = _Emptier(kinds, converted, lambda done: report("Finding the weights", done / len(names)))
    with register_module_parameter_registration_hook(emptier.take):
        model, unused = builder.build("cpu", builder.state(emptier.map))
    found = {
        path: {name: extent for name in own if (extent := emptier.release(model.get_parameter(name)))}
        for path, own in blocks.items()
    }
    for parameter in model.parameters():  # such as the last norm, which looks like a block's
        if extent := emptier.release(parameter):
            parameter.data = read_tensor(extent)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.clone())
    return MetaModel(model.eval().requires_grad_(False), found, converted, builder.notes_on(unused))


def _kind(model: Any, path: str) -> tuple[type, str, torch.Size]:
    owner, _, name = path.rpartition(".")
    return type(model.get_submodule(owner)), name, model.get_parameter(path).shape


class _Emptier:
    """Sees each parameter as it is set. A module does not know its path then, so a block's are known by their kind."""

    def __init__(self, kinds: set[tuple[type, str, torch.Size]], spill: Path, progress: Callable[[int], None]) -> None:
        self._kinds, self._spill, self._progress = kinds, spill, progress
        self._mappings: WeakValueDictionary[tuple[int, Extent], mmap.mmap] = WeakValueDictionary()
        self._taken: dict[torch.nn.Parameter, Extent] = {}

    def map(self, extent: Extent) -> torch.Tensor:
        mapping = map_extent(extent, mmap.ACCESS_READ)
        view = view_of(mapping, extent)
        self._mappings[view.data_ptr(), extent] = mapping
        return view

    def take(self, module: Any, name: str, parameter: torch.nn.Parameter) -> None:
        if parameter.is_meta or parameter in self._taken:
            return
        extent = next((extent for address, extent in self._mappings if address == parameter.data_ptr()), None)
        if not (extent and parameter.is_contiguous() and parameter.shape == extent.info.shape):
            extent = None
        if (type(module), name, parameter.shape) in self._kinds:
            self._taken[parameter] = extent or write_tensor(parameter, self._spill)
            parameter.data = torch.zeros((), dtype=parameter.dtype).expand(parameter.shape)
            self._progress(len(self._taken) - 1)
        elif extent:
            parameter.data = read_tensor(extent)

    def release(self, parameter: torch.nn.Parameter) -> Extent | None:
        return self._taken.pop(parameter, None)
