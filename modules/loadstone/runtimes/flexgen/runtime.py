"""FlexGen's schedule for any transformers decoder: each block is fetched once, and every request passes through it.

The forward pass is transformers' own. It runs in a greenlet, which waits before each block for that block's turn. Where
the cache or the activations are moved away between turns, each request has a pass of its own.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from transformers.cache_utils import Cache

from loadstone.engine.runtime import FloatArray, Span
from loadstone.errors import LoadError
from loadstone.runtimes.configs import TorchConfig
from loadstone.runtimes.flexgen.cache import ParkedCache
from loadstone.runtimes.flexgen.weights import StreamedWeights
from loadstone.runtimes.torch.cache_copies import CacheCopy
from loadstone.runtimes.torch.files import map_file, write_tensor
from loadstone.runtimes.torch.loading import Builder
from loadstone.runtimes.torch.meta_init import load_on_meta
from loadstone.runtimes.torch.modules import compute_elsewhere
from loadstone.runtimes.torch.pool import Pool
from loadstone.runtimes.torch.runtime import TorchRuntime
from loadstone.tasks import Report

_CACHE_MOVES = "Its cache is offloaded. Set percent so that the cache stays where the model computes."


class FlexgenRuntime(TorchRuntime):
    _sequences = 64

    def __init__(self, config: TorchConfig, report: Report) -> None:
        super().__init__(config, report)
        if self._parked.moves_anything:  # its cache is out of the way already
            self.facts = replace(self.facts, swaps=False, kv_shape=None, why_no_prefix=_CACHE_MOVES)

    def _load(self, config: TorchConfig, report: Report) -> tuple[Any, tuple[str, ...]]:
        assert config.policy is not None
        assert config.scratch is not None
        self._policy, self._scratch = config.policy, config.scratch
        hollow = load_on_meta(Builder(config, self._dtype), config.scratch, report)
        if not hollow.blocks:
            raise LoadError(f"{type(hollow.model).__name__} has no stack of layers to stream. Use another loader.")
        streamed = {name for block in hollow.blocks.values() for name in block}
        table, head = hollow.model.get_input_embeddings(), hollow.model.get_output_embeddings()
        # A lookup costs the CPU nothing, and the table can take a good part of a small card.
        if in_ram := self._device.type == "cuda" and head is not None and head.weight is not table.weight:
            compute_elsewhere(table, ("cpu",), (self._device,))
        for name, tensor in (*hollow.model.named_parameters(), *hollow.model.named_buffers()):
            if name not in streamed and not (in_ram and tensor is table.weight):
                tensor.data = tensor.data.to(self._device)
        self._weights = StreamedWeights(hollow, config.policy, self._device, config.scratch, report)
        self._parked = ParkedCache(config.policy.cache_tiers(len(hollow.blocks)), self._device, config.scratch)
        self._turns: dict[greenlet, Span] = {}
        self._kept: dict[int, int] = {}  # for each sequence, how much of its cache the current pass started from
        for number, path in enumerate(hollow.blocks):
            block = hollow.model.get_submodule(path)
            block.register_forward_pre_hook(partial(self._before, number), with_kwargs=True)
            block.register_forward_hook(partial(self._after, number), with_kwargs=True)
        return hollow.model, hollow.notes

    @torch.inference_mode()
    def run(self, spans: Sequence[Span]) -> list[FloatArray]:
        if self._pool and spans:
            self._turns = {greenlet(partial(self._pool.run, spans)): spans[0]}
            together: list[FloatArray] = self._take_turns()[0]
            return together
        self._turns = {greenlet(partial(self._run, span)): span for span in spans}
        return self._take_turns()

    def _make_pool(self, config: TorchConfig) -> Pool | None:
        here = ("gpu", "cpu") if self._device.type == "cpu" else ("gpu",)
        stays = not self._parked.moves_anything and self._policy.activations in here
        return super()._make_pool(config) if stays else None

    def _take_turns(self) -> list[Any]:
        # Each is the number of the block that a pass waits for, or its logits.
        outcomes = {turn: turn.switch() for turn in self._turns}
        while waiting := {turn: block for turn, block in outcomes.items() if not turn.dead}:
            self._weights.enter(block := min(waiting.values()))
            outcomes |= {turn: turn.switch() for turn, wanted in waiting.items() if wanted == block}
        self._weights.leave()
        return [*outcomes.values()]

    def truncate(self, sequence: int, length: int) -> int:
        if not (left := super().truncate(sequence, length)):
            self._parked.forget(sequence)
        return left

    def roll_back(self, sequence: int, length: int, checkpoint: CacheCopy) -> bool:
        super().roll_back(sequence, length, checkpoint)
        self._parked.forget_windows(self._caches[sequence], sequence)
        return True

    def _copy_cache(self, source: int, target: int) -> Any:
        return self._parked.copy(self._caches[source], source, target)

    def _before(self, number: int, _: object, inputs: tuple[Any, ...], named: dict[str, Any]) -> None:
        turn = getcurrent()
        assert turn.parent is not None
        hidden: Any = inputs[0] if inputs else named.get("hidden_states")
        sequence = self._turns[turn].sequence
        # A pass that is alone is next in any case.
        if parked := len(self._turns) > 1 and isinstance(hidden, torch.Tensor) and self._policy.activations != "gpu":
            path = self._scratch / f"hidden-{sequence}"
            on_disk = self._policy.activations == "disk"
            hidden.data = map_file(write_tensor(hidden, path, 0).info.path, hidden) if on_disk else hidden.cpu()
        turn.parent.switch(number)
        if parked:
            hidden.data = hidden.to(self._device, copy=on_disk)
        if (cache := _cache_in(inputs, named)) is not None:
            self._kept[sequence] = _length(cache, number)
            self._parked.bring(cache, number)

    def _after(self, number: int, _: object, inputs: tuple[Any, ...], named: dict[str, Any], __: object) -> None:
        if (cache := _cache_in(inputs, named)) is not None:
            sequence = self._turns[getcurrent()].sequence
            self._parked.park(cache, number, sequence, self._kept[sequence], _length(cache, number))


def _cache_in(inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
    return next((value for value in (*inputs, *named.values()) if isinstance(value, Cache)), None)


def _length(cache: Any, layer: int) -> int:
    own: Any = cache.layers[layer] if layer < len(cache.layers) else None
    return int(own.get_seq_length()) if hasattr(own, "get_seq_length") else 0
