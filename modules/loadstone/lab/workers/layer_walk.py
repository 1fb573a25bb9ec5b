"""Takes many samples through any decoder together, with one layer on the device at a time.

Each sample is an ordinary forward pass in a greenlet of its own, which waits in front of every layer. So the model
itself makes each layer's masks and positions.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from greenlet import getcurrent, greenlet

from loadstone.formats.extents import Extent
from loadstone.runtimes.configs import TorchConfig
from loadstone.runtimes.torch.files import read_tensor
from loadstone.runtimes.torch.loading import Builder, load_model
from loadstone.runtimes.torch.meta_init import load_on_meta
from loadstone.runtimes.torch.modules import parameter_blocks
from loadstone.tasks import Report


class _AtTheHeadError(Exception):
    """Ends a pass: its logits are not needed."""


class LayerWalk:
    def __init__(self, runtime_config: TorchConfig, device: torch.device, scratch: Path, report: Report) -> None:
        self._device = device
        self._dtype = getattr(torch, runtime_config.cpu_dtype if device.type == "cpu" else runtime_config.dtype)
        # bitsandbytes' weights cannot move once they are on a GPU.
        self._home = device if runtime_config.checkpoint.bitsandbytes else torch.device("cpu")
        self._extents: Mapping[str, Mapping[str, Extent]] = {}
        if runtime_config.checkpoint.method:
            self.model, _ = load_model(runtime_config, self._home, self._dtype, report)
        else:
            on_meta = load_on_meta(Builder(runtime_config, getattr(torch, runtime_config.dtype)), scratch, report)
            self.model, self._extents = on_meta.model, on_meta.blocks
            for name, parameter in self.model.named_parameters():
                if parameter.is_floating_point() and not any(name in own for own in self._extents.values()):
                    parameter.data = parameter.data.to(self._dtype)
        self.blocks = [*parameter_blocks(self.model)]
        self._uses = Counter(parameter for _, parameter in self.model.named_parameters(remove_duplicate=False))

    @torch.no_grad()
    def run(
        self, samples: Sequence[list[int]], starts: Sequence[int], extras: Callable[[], dict[str, Any]], report: Report
    ) -> None:
        """`starts` are the samples' first positions."""
        walker = getcurrent()

        def wait(path: str, _: Any, arguments: Any, options: Any) -> Any:
            walker.switch(path)
            return send_to_device((arguments, options), self._device)

        def stop(*_: object) -> None:
            raise _AtTheHeadError

        for path in self.blocks:
            block = self.model.get_submodule(path)
            block.register_forward_pre_hook(partial(wait, path), with_kwargs=True)
            block.register_forward_hook(lambda _, __, output: send_to_device(output, self._home))
        if (head := self.model.get_output_embeddings()) is not None:
            head.register_forward_pre_hook(stop)
        passes = [greenlet(partial(self._forward, *sample, extras())) for sample in zip(samples, starts, strict=True)]
        path, *_ = [one.switch() for one in passes]
        while path:
            self._bring(current := path)
            for done, one in enumerate(passes):
                report("", (self.blocks.index(current) + done / len(passes)) / len(self.blocks))
                path = one.switch()
            self._release(current)

    def _forward(self, tokens: list[int], start: int, extras: dict[str, Any]) -> None:
        if start and "position_ids" in inspect.signature(self.model.forward).parameters:
            extras["position_ids"] = torch.arange(start, start + len(tokens), device=self._home)[None]
        with suppress(_AtTheHeadError):
            self.model(input_ids=torch.tensor([tokens], device=self._home), **extras)

    def _bring(self, path: str) -> None:
        for name, extent in self._extents.get(path, {}).items():
            tensor = read_tensor(extent).to(self._device)
            self.model.get_parameter(name).data = tensor.to(self._dtype) if tensor.is_floating_point() else tensor
        if self._home != self._device:
            self.model.get_submodule(path).to(self._device)

    def _release(self, path: str) -> None:
        for parameter in map(self.model.get_parameter, self._extents.get(path, ())):
            if self._uses[parameter] == 1:  # or a later layer shares it
                parameter.data = parameter.new_empty(0)
        if self._home != self._device:
            self.model.get_submodule(path).to(self._home)
