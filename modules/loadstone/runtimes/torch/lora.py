"""LoRA on any torch model. It hooks the layers and leaves their weights alone, so they may be quantized in any way."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from loadstone.engine.runtime import Adapter
from loadstone.errors import LoadError
from loadstone.formats.lora import LoraPair, misfit, read_lora
from loadstone.formats.text_part import is_beside_text
from loadstone.runtimes.torch.experts import (
    GATE_UP,
    HALVES,
    ExpertIndex,
    is_experts,
    layer_shapes,
    project,
    run_experts,
)
from loadstone.runtimes.torch.modules import ModuleIndex, forward_name, linear_shape

Factors = tuple[torch.Tensor, torch.Tensor]  # [inputs, rank] and [rank, outputs]
ExpertFactors = dict[tuple[str, int], Factors]  # by a layer's name and its expert's number


class Lora:
    """Making one raises unless all of it fits the model, and changes nothing."""

    def __init__(self, model: Any, adapter: Adapter, device: torch.device, dtype: torch.dtype) -> None:
        self._model, self._adapter, self._device, self._dtype = model, adapter, device, dtype
        self._index, self._expert_index = ModuleIndex(model), ExpertIndex(model)
        self._linears: dict[Any, Factors] = {}
        self._routers: dict[Any, Factors] = {}
        self._experts = defaultdict[Any, ExpertFactors](dict)
        self._undo = ExitStack()
        for path, pair in read_lora(adapter.path).items():
            if not is_beside_text(path):
                self._add(path, pair)

    def attach(self) -> None:
        for module, factors in self._linears.items():
            self._undo.enter_context(module.register_forward_hook(partial(_add_product, factors)))
        for module, factors in self._routers.items():
            self._replace_forward(module, partial(_with_merged, module, getattr(module, forward_name(module)), factors))
        for module, every in self._experts.items():
            self._replace_forward(module, partial(run_experts, module, partial(_project, module, every)))

    def detach(self) -> None:
        self._undo.close()

    def _add(self, path: str, pair: LoraPair) -> None:
        if pair.down.ndim == 3:
            owner, _, name = path.rpartition(".")
            module = self._find(owner)
            shape = layer_shapes(module).get(name) if is_experts(module) else None
            self._check(path, pair, shape and (module.num_experts, *shape))
            down, up = self._factors(pair)
            self._experts[module] |= {(name, number): own for number, own in enumerate(zip(down, up, strict=True))}
        elif layer := self._expert_index.find(path):  # it was trained before transformers fused them
            module = self._model.get_submodule(layer.experts)
            self._check(path, pair, layer_shapes(module).get(layer.name) if layer.number < module.num_experts else None)
            self._experts[module][layer.name, layer.number] = self._factors(pair)
        elif shape := linear_shape(module := self._find(path)):
            self._check(path, pair, shape)
            self._linears[module] = self._factors(pair)
        else:
            weight: Any = None if isinstance(module, torch.nn.Embedding) else getattr(module, "weight", None)
            self._check(path, pair, None if weight is None else tuple(getattr(weight, "ds_shape", weight.shape)))
            self._routers[module] = self._factors(pair)

    def _find(self, path: str) -> Any:
        found = self._index.find(path) or self._index.find(path.replace("block_sparse_moe", "mlp"))
        return self._model.get_submodule(found) if found else None

    def _check(self, path: str, pair: LoraPair, shape: tuple[int, ...] | None) -> None:
        if why := misfit(self._adapter.name, path, pair, shape):
            raise LoadError(why)

    def _factors(self, pair: LoraPair) -> Factors:
        down, up = (
            torch.tensor(part.swapaxes(-1, -2), device=self._device, dtype=self._dtype)
            for part in (pair.down, pair.up * self._adapter.scale)
        )
        return down, up

    def _replace_forward(self, module: Any, forward: Callable[..., Any]) -> None:
        name = forward_name(module)
        self._undo.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, forward)


def _product(factors: Factors, inputs: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    down, up = factors
    return (inputs.to(down) @ down @ up).to(like)


def _add_product(factors: Factors, _: object, inputs: Any, output: torch.Tensor) -> torch.Tensor:
    return output + _product(factors, inputs[0], output)


def _with_merged(module: Any, forward: Callable[..., Any], factors: Factors, *inputs: Any, **named: Any) -> Any:
    """A router returns its choices, to which nothing can be added. Its weight is small, so that is changed instead."""
    own = module._parameters["weight"]
    module._parameters["weight"] = own + (factors[0] @ factors[1]).T.to(own)
    try:
        return forward(*inputs, **named)
    finally:
        module._parameters["weight"] = own


def _project(experts: Any, every: ExpertFactors, name: str, number: int, inputs: torch.Tensor) -> torch.Tensor:
    output = project(experts, name, number, inputs)
    if factors := every.get((name, number)):
        return output + _product(factors, inputs, output)
    if name != GATE_UP:
        return output
    halves = zip((every.get((half, number)) for half in HALVES), output.chunk(2, -1), strict=True)
    return torch.cat([part + _product(factors, inputs, part) if factors else part for factors, part in halves], -1)
