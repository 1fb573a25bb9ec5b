"""Collects the ranges of a decoder's activations, keys and values, and writes them as Aphrodite's calibration does."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from loadstone.errors import LoadstoneError
from loadstone.lab.layers import OUTLIER_FACTOR, Export, Layer
from loadstone.lab.staging import beside
from loadstone.lab.workers.layer_walk import LayerWalk
from loadstone.runtimes.configs import TorchConfig
from loadstone.runtimes.torch.loading import choose_device
from loadstone.runtimes.torch.modules import cache_argument, linear_shape
from loadstone.runtimes.torch.pool import can_pool
from loadstone.tasks import Report, with_time_left

_ALL, _EXTREMES = ("max", "min", "mean", "absmax", "absmean"), ("max", "min", "absmax")
_LARGEST_HALF = torch.finfo(torch.float16).max


class _Channels:
    def __init__(self) -> None:
        self.found: dict[str, torch.Tensor] = {}
        self._calls = 0

    def add(self, activations: torch.Tensor) -> None:
        """Take in activations of shape [positions, ...]. Each call counts equally in a mean."""
        values, old = activations.float(), self.found
        new = {"max": values.amax(0), "min": values.amin(0), "mean": values.mean(0), "absmean": values.abs().mean(0)}
        self._calls += 1
        if old:
            new["max"], new["min"] = new["max"].maximum(old["max"]), new["min"].minimum(old["min"])
            new |= {name: old[name].lerp(new[name], 1 / self._calls) for name in ("mean", "absmean")}
        self.found = new | {"absmax": new["max"].maximum(-new["min"])}


_Observed = dict[str, _Channels]  # by a module's path


def collect(
    runtime_config: TorchConfig,
    samples: list[list[int]],
    context_length: int,
    export: Export,
    folder: Path,
    report: Report,
) -> tuple[list[Layer], list[int], list[str]]:
    """Write the statistics to `folder`. Returns each layer's summary, the samples' first positions, and notes."""
    torch.set_num_threads(runtime_config.threads)
    device, device_name, device_notes = choose_device(runtime_config, runtime_config.placement.main)
    (scratch := beside(folder, "weights")).mkdir()
    walk = LayerWalk(runtime_config, device, scratch, report)
    inputs, outputs, keys, values = (defaultdict[str, _Channels](_Channels) for _ in range(4))
    _watch_modules(walk, inputs, outputs)

    class WatchedCache(DynamicCache):  # type: ignore[misc]
        def update(self, key: torch.Tensor, value: torch.Tensor, layer_idx: int, *_: object, **__: object) -> Any:
            """Keeps nothing, as no token follows."""
            for observed, tensor in ((keys, key), (values, value)):
                observed[walk.blocks[layer_idx]].add(tensor[0].transpose(0, 1))
            _check_ranks(key.shape[1], export.ranks)
            return key, value

    def extras() -> dict[str, Any]:
        if (argument := cache_argument(walk.model)) not in ("cache", "past_key_values"):
            return {"use_cache": False}
        return {argument: WatchedCache(config=walk.model.config), "use_cache": True}

    starts = _starts(walk.model, len(samples), context_length - len(samples[0]))
    walk.run(samples, starts, extras, with_time_left(report, f"Calibrating it on the {device_name}"))
    notes, files = [*device_notes], {"inputs": inputs, "outputs": outputs, "key": keys, "value": values}
    largest = torch.stack([one.found["absmax"].max().cpu() for kind in files.values() for one in kind.values()]).max()
    if not largest.isfinite():
        raise LoadstoneError("Its activations overflow in this float type. Set device to cpu, which uses float32.")
    if largest > _LARGEST_HALF:
        notes.append(f"Activations reach {largest:,.0f}, and the files' float16 ends at 65,504.")
    if not keys:
        notes.append("It keeps no keys or values, so there are no scales for a cache.")
    for name, observed in files.items():
        kept = _EXTREMES if name in ("key", "value") else _ALL
        table = {what: {path: _half(one.found[what]) for path, one in observed.items()} for what in kept}
        torch.save(table, folder / f"{name}_stats.pth")
    for number, path in enumerate(keys):
        _write_scales(number, keys[path], values[path], export, folder)
    return [_summary(path, inputs, keys.get(path), values.get(path)) for path in walk.blocks], starts, notes


def _watch_modules(walk: LayerWalk, inputs: _Observed, outputs: _Observed) -> None:
    def watch(path: str, is_linear: bool, _: Any, arguments: Any, output: Any) -> None:
        for observed, tensor in ((inputs, arguments[0] if is_linear else None), (outputs, output)):
            tensor = tensor[0] if isinstance(tensor, tuple) else tensor
            if tensor is not None and tensor.numel():  # an expert may get no token
                observed[path].add(tensor.reshape(-1, tensor.shape[-1]))

    inside = tuple(f"{path}." for path in walk.blocks)
    for path, module in walk.model.named_modules():
        is_linear = bool(linear_shape(module)) and path.startswith(inside)
        if is_linear or ("norm" in type(module).__name__.lower() and not any(module.children())):
            module.register_forward_hook(partial(watch, path, is_linear))


def _starts(model: Any, count: int, last: int) -> list[int]:
    """Keys turn with their position, and nothing else depends on it. So every other sample starts further on."""
    turns = can_pool(model) and getattr(model.config, "rope_parameters", None)
    return [last * (at + 1) // count if turns and at % 2 else 0 for at in range(count)]


def _check_ranks(heads: int, ranks: int) -> None:
    if heads % ranks:
        fitting = ", ".join(str(count) for count in range(1, heads + 1) if heads % count == 0)
        raise LoadstoneError(f"Its {heads} key heads cannot be shared among {ranks} ranks. num_tp may be {fitting}.")


def _half(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clamp(-_LARGEST_HALF, _LARGEST_HALF).half().cpu()


def _write_scales(number: int, keys: _Channels, values: _Channels, export: Export, folder: Path) -> None:
    """In float16 and then widened, to give the same bytes as Aphrodite. A scale is never 0."""
    for rank in range(export.ranks):
        figures = []
        for observed in (keys, values):
            highest, lowest, largest = (_half(observed.found[what]).chunk(export.ranks)[rank] for what in _EXTREMES)
            if export.symmetric:
                figures += [(largest.max() / (2 ** (export.bits - 1) - 1)).clamp(min=2**-24)]
            else:
                span, middle = highest.max() - lowest.min(), (highest.max() + lowest.min()) / 2
                figures += [(span / (2**export.bits - 1)).clamp(min=2**-24), middle]
        data = np.array([float(figure) for figure in figures], np.float32).tobytes()
        (folder / f"layers.{number}.past_kv_scale.{rank}.weight").write_bytes(data)


def _summary(path: str, inputs: _Observed, keys: _Channels | None, values: _Channels | None) -> Layer:
    sizes = [one.found["absmax"].cpu() for name, one in inputs.items() if name.startswith(f"{path}.")] or [
        torch.zeros(1)
    ]
    outliers = torch.cat([size > OUTLIER_FACTOR * size.median() for size in sizes]).float().mean()
    ranges = [(float(one.found["min"].min()), float(one.found["max"].max())) if one else None for one in (keys, values)]
    return Layer(path, float(torch.cat(sizes).max()), float(torch.cat(sizes).median()), float(outliers), *ranges)
