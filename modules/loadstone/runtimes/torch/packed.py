"""Builds a model from packed layers: on GPTQModel's kernels, or else unpacked to floats.

transformers' own GPTQ and AWQ loading takes one layout, with one width for all layers. So it is given float weights,
or stand-ins for them that take no memory, and the kernels are swapped in afterwards.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from loadstone.errors import LoadError
from loadstone.formats.packed.reading import read_codes, read_grid
from loadstone.formats.weights import WeightReader, list_tensors
from loadstone.imports import quick_imports
from loadstone.runtimes.configs import TorchConfig
from loadstone.runtimes.placement import Place
from loadstone.runtimes.torch.experts import separate
from loadstone.runtimes.torch.modules import ModuleIndex, compute_elsewhere, linear_shape
from loadstone.runtimes.torch.stored_experts import StoredExperts, float_linear
from loadstone.runtimes.torch.unpacking import Unpackers
from loadstone.tasks import Report

# From a state dict to a model on the CPU, and the names that the model had no place for.
Build = Callable[[dict[str, torch.Tensor]], tuple[Any, set[str]]]


def load_packed(
    config: TorchConfig, skeleton: Any, build: Build, device: torch.device, places: Mapping[str, Place],
    dtype: torch.dtype, report: Report,
) -> tuple[Any, set[str], tuple[str, ...]]:  # fmt: skip
    """The model, the tensors that it did not use, and notes. A block's packed layers compute where `places` says."""
    checkpoint, index = config.checkpoint, ModuleIndex(skeleton)
    reader = WeightReader({**checkpoint.tensors, **list_tensors([config.rewritten] if config.rewritten else [])})
    state = {name: stored_tensor(reader, name, dtype) for name in checkpoint.plain}
    divisors = {name: state.pop(name) for name in list(state) if name.endswith(".scales")}
    experts = StoredExperts(config, skeleton)
    swaps, homes, unpacked = {}, {}, 0

    @cache
    def kernels_on(home: torch.device) -> Any:
        if not config.kernels:
            return Unpackers(reader, home) if config.unpack_on_use else None
        with quick_imports():
            from loadstone.runtimes.torch.kernels import Kernels
        return Kernels(reader, home, dtype_on(home))

    def dtype_on(home: torch.device) -> torch.dtype:
        return dtype if home.type == device.type else getattr(torch, config.cpu_dtype)

    def home_of(path: str | None) -> torch.device:
        return next((torch.device(at) for block, at in places.items() if f"{path}".startswith(f"{block}.")), device)

    for done, (name, layer) in enumerate(checkpoint.packed.items()):
        report("Reading the weights", done / len(checkpoint.packed))
        grid, is_expert = read_grid(layer, reader), layer.path in experts.paths
        path = experts.paths[layer.path] if is_expert else index.find(layer.path)
        fits = is_expert or (path and linear_shape(skeleton.get_submodule(path)) == (layer.outputs, layer.inputs))
        if fits:
            homes[path] = home_of(path)
        if fits and (kernels := kernels_on(homes[path])) and (kernel := kernels.choose(layer, grid)):
            swaps[path] = kernels.build(kernel, layer, grid, state.get(f"{layer.path}.bias"))
            weight = _stand_in((layer.outputs, layer.inputs), dtype)
        else:
            weight = torch.from_numpy(grid.weights(read_codes(layer, reader))).to(dtype)
            unpacked += 1
        state[name] = weight.T if checkpoint.stores_linears_transposed and layer.path != "lm_head" else weight
    reader.close()
    for stored_path, path in experts.paths.items():
        weight, bias = state.pop(f"{stored_path}.weight"), state.pop(f"{stored_path}.bias", None)
        if path not in swaps:
            homes[path] = home = home_of(path)
            swaps[path] = float_linear(weight, bias).to(home, dtype_on(home))
    state |= {name: _stand_in(shape, dtype) for name, shape in experts.fused_shapes.items()}

    biases = {layer.path: state.get(f"{layer.path}.bias") for layer in checkpoint.packed.values()}
    model, unused = build(state)
    for path in experts.modules:
        separate(model.get_submodule(path))
    for stored_path, bias in biases.items():
        # Early GPTQ tools gave every layer a bias, and ran it, whatever the config said.
        if bias is not None and (path := index.find(stored_path)):
            if bias.any() and model.get_submodule(path).bias is None:
                model.get_submodule(path).bias = torch.nn.Parameter(bias, requires_grad=False)
            unused -= {f"{stored_path}.bias", f"{path}.bias"}
    elsewhere = {path: home for path, home in homes.items() if home != device}
    for path in elsewhere.keys() - swaps.keys():
        swaps[path] = model.get_submodule(path).to(homes[path], dtype_on(homes[path]))
    for path, module in swaps.items():
        model.set_submodule(path, torch.nn.Identity() if path in elsewhere else module)
    for name, divisor in divisors.items():
        if (path := index.find(name.removesuffix(".scales"))) is None:
            raise LoadError(
                f"{name} scales an activation that this model does not have. Use another copy of the model."
            )
        model.get_submodule(path).register_forward_hook(partial(_divide, divisor.to(device)))
    model.to(device)
    for path, home in elsewhere.items():
        model.set_submodule(path, swaps[path])
        compute_elsewhere(swaps[path], (home, dtype_on(home)), (device, dtype))
    if kernels := kernels_on(device):
        kernels.finish(model)
    note = f"No kernel fits {unpacked} of its packed layers, so they are unpacked to floats."
    return model, unused, (note,) if kernels and unpacked else ()


def stored_tensor(reader: WeightReader, name: str, dtype: torch.dtype) -> torch.Tensor:
    values = reader.read(name)
    if reader.tensors[name].dtype == "bfloat16":
        return torch.tensor(values.view(np.int16)).view(torch.bfloat16).to(dtype)
    return torch.tensor(values, dtype=dtype if values.dtype.kind == "f" else None)


def _stand_in(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros(1, dtype=dtype).expand(shape)


def _divide(divisor: torch.Tensor, _: object, __: object, output: torch.Tensor) -> torch.Tensor:
    """AWQ multiplied the next layer's columns by it."""
    return output / divisor
