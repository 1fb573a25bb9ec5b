"""LoRA on any torch model. It hooks the layers and leaves their weights alone, so they may be quantized in any way."""

from functools import partial
from typing import Any

import torch

from loadstone.engine.runtime import Adapter
from loadstone.errors import LoadError
from loadstone.formats.lora import misfit, read_lora
from loadstone.runtimes.torch.modules import ModuleIndex, linear_shape


def attach_lora(model: Any, adapter: Adapter, device: torch.device, dtype: torch.dtype) -> list[Any]:
    """Returns the hooks' handles. Nothing is attached unless all of it fits."""
    index, hooks = ModuleIndex(model), []
    for path, pair in read_lora(adapter.path).items():
        found = index.find(path)
        module = model.get_submodule(found) if found else None
        if why := misfit(adapter.name, path, pair, linear_shape(module)):
            raise LoadError(why)
        down, up = (torch.tensor(part.T, device=device, dtype=dtype) for part in (pair.down, pair.up * adapter.scale))
        hooks.append((module, partial(_add_product, down, up)))
    return [module.register_forward_hook(hook) for module, hook in hooks if module is not None]


def _add_product(down: torch.Tensor, up: torch.Tensor, _: object, inputs: Any, output: torch.Tensor) -> torch.Tensor:
    return output + (inputs[0].to(down.device, down.dtype) @ down @ up).to(output.device, output.dtype)
