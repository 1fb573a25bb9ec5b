"""Adds a control vector to the outputs of a transformers model's layers, and reads those outputs."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from loadstone.engine.runtime import FloatArray


class ResidualStream:
    def __init__(self, model: Any, device: torch.device) -> None:
        config = model.config.get_text_config()
        count, width = getattr(config, "num_hidden_layers", 0), getattr(config, "hidden_size", 0)
        # Experts may be as many as the layers, but lie deeper. A picture encoder's layers are not built here.
        stacks = {path: one for path, one in model.named_modules() if isinstance(one, torch.nn.ModuleList)}
        paths = [path for path, stack in stacks.items() if len(stack) == count]
        self._layers = [*stacks[min(paths, key=lambda path: path.count("."))]] if paths else []
        self.shape = (count, width) if self._layers[1:] and width else None
        self._device = device
        self._directions: torch.Tensor | None = None

    def steer(self, directions: FloatArray | None) -> bool:
        """Whether hooks were added. They stay, and their tensor is changed in place, so a CUDA graph stays right."""
        assert self.shape
        is_first = self._directions is None
        if self._directions is None:
            self._directions = torch.zeros(self.shape[0] - 1, self.shape[1], device=self._device)
            for layer, direction in zip(self._layers[1:], self._directions, strict=True):
                layer.register_forward_hook(partial(_add, direction))
        if directions is None:
            self._directions.zero_()
        else:
            self._directions.copy_(torch.tensor(directions))
        return is_first

    def outputs_during(self, forward: Callable[[], object]) -> FloatArray:
        """Of every layer, as [layers, tokens, hidden_size]."""
        found: list[list[torch.Tensor]] = [[] for _ in self._layers]

        def keep(parts: list[torch.Tensor], _: object, __: object, output: Any) -> None:
            hidden = output if isinstance(output, torch.Tensor) else output[0]
            parts.append(hidden.to("cpu", torch.float32, copy=True).flatten(0, -2))

        with ExitStack() as hooks:
            for layer, parts in zip(self._layers, found, strict=True):
                hooks.enter_context(layer.register_forward_hook(partial(keep, parts)))
            forward()
        outputs: FloatArray = torch.stack([*map(torch.cat, found)]).numpy()
        return outputs


def _add(direction: torch.Tensor, _: object, __: object, output: Any) -> Any:
    if isinstance(output, torch.Tensor):
        return output + direction.to(output)
    return output[0] + direction.to(output[0]), *output[1:]
