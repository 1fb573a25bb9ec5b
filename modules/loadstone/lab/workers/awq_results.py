"""llm-awq's search results: reads them, applies them to float weights, and packs those."""

import copy
import io
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from loadstone.errors import BadFileError
from loadstone.formats.packed.layer import Grid, Layout, PackedLayer
from loadstone.formats.packed.standard import standard_codes, standard_grid
from loadstone.formats.weights import WeightReader
from loadstone.lab.workers.shards import half_type, write_config, write_shards
from loadstone.runtimes.configs import TorchConfig
from loadstone.runtimes.torch.loading import Builder
from loadstone.runtimes.torch.modules import ModuleIndex, linear_shape, parameter_blocks
from loadstone.runtimes.torch.packed import stored_tensor
from loadstone.tasks import Report, with_time_left

_Step = Callable[[torch.Tensor], torch.Tensor]
_Tensors = Iterator[tuple[str, torch.Tensor]]
_TOP = 15  # the largest code


def apply(
    runtime_config: TorchConfig, name: str, data: bytes, group_size: int, is_wanted: bool, folder: Path, report: Report
) -> list[str]:
    """Write the AWQ copy, and return notes. The clips' own group size overrides `group_size`, unless it `is_wanted`."""
    torch.set_num_threads(runtime_config.threads)
    dtype, skeleton = half_type(runtime_config.dtype), Builder(runtime_config, torch.float32, whole=True).skeleton()
    changes = _Changes(name, data, skeleton)
    if changes.group_sizes - {group_size} and (is_wanted or len(changes.group_sizes) > 1):
        sizes = " and ".join(map(str, sorted(changes.group_sizes)))
        raise BadFileError(f"{name} was searched with groups of {sizes}, not {group_size}. Unset group_size.")
    group_size = next(iter(changes.group_sizes), group_size)
    blocks = tuple(f"{path}." for path in parameter_blocks(skeleton))
    linears = {path: linear_shape(module) for path, module in skeleton.named_modules() if linear_shape(module)}
    inside = {path: shape for path, shape in linears.items() if shape and path.startswith(blocks)}
    packed = {path for path, (outputs, inputs) in inside.items() if outputs % 32 == inputs % group_size == 0}
    progress, checkpoint = with_time_left(report, "Scaling and packing it"), runtime_config.checkpoint

    def tensors() -> _Tensors:
        reader, stored_paths = WeightReader(checkpoint.tensors), {}
        for done, stored in enumerate(plain := checkpoint.plain):
            progress("", done / len(plain))
            stored_path, _, part = stored.rpartition(".")
            path, tensor = changes.index.find(stored_path) or "", stored_tensor(reader, stored, torch.float32)
            stored_paths[path] = stored_path
            turned = checkpoint.stores_linears_transposed and path in inside and part == "weight"
            tensor = tensor.T if turned else tensor
            for step in changes.steps.pop((path, part), ()):
                tensor = step(tensor)
            if path in packed and part == "weight":
                yield from _packed(stored_path, tensor, group_size)
            else:
                yield stored, (tensor.T if turned else tensor).to(dtype if tensor.is_floating_point() else tensor.dtype)
        for path, (linear, scales) in changes.activations.items():  # named as the weights beside them are
            outer = stored_paths[linear].removesuffix(linear[len(block := _block_of(path, blocks)) :])
            yield f"{outer}{path.removeprefix(block)}.scales", scales.to(dtype)

    write_shards(tensors(), folder)
    if unapplied := [path for path, part in changes.steps if part == "weight"]:
        raise BadFileError(f"{name} changes {unapplied[0]}, which the model's files store in another form. {_CURE}")
    floats = sorted(inside.keys() - packed)
    settings = {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": True, "version": "gemm"}
    write_config(checkpoint.config, dtype, settings | {"modules_to_not_convert": floats or None}, folder)
    notes = [f"{name} was applied, with groups of {group_size}."]
    if floats:
        notes.append(f"{len(floats)} of its matrices fit no kernel, and stay floats.")
    return notes


def adds_one(norm: Any) -> bool:
    """Whether a norm multiplies by 1 + weight, as Gemma's do."""
    zeroed = copy.deepcopy(norm).to_empty(device="cpu").float().requires_grad_(False)
    for parameter in zeroed.parameters():
        parameter.zero_()
    return bool(zeroed(torch.arange(float(len(zeroed.weight)))[None, None]).any())


_CURE = "Choose the results that were searched on this model."


class _Changes:
    """What happens to each tensor, in order. All of it is checked against the model before a weight is read."""

    def __init__(self, name: str, data: bytes, skeleton: Any) -> None:
        self._name, self._skeleton, self.index = name, skeleton, ModuleIndex(skeleton)
        self.steps: dict[tuple[str, str], list[_Step]] = defaultdict(list)
        self.activations: dict[str, tuple[str, torch.Tensor]] = {}  # with the linear layer after each
        self.group_sizes: set[int] = set()
        try:
            results = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
            scales = [(str(before), [*map(str, after)], v.detach().float()) for before, after, v in results["scale"]]
            clips = [(str(path), limits.detach().float()) for path, limits in results["clip"]]
        except Exception:  # torch raises whatever its unpickler does
            scales, clips = [], []
        if not scales or not all(after for _, after, _ in scales):
            raise BadFileError(f"{name} is not a file of llm-awq's search results, with lists named scale and clip.")
        for entry in scales:
            self._scale(*entry)
        for path, limits in clips:
            self._clip(path, limits)
        changed = {path for path, _ in self.steps}
        for block in parameter_blocks(skeleton):
            if not any(path.startswith(f"{block}.") for path in changed):
                raise BadFileError(f"{name} has nothing for {block}. {_CURE}")

    def _scale(self, before: str, after: list[str], scales: torch.Tensor) -> None:
        self._require(scales.ndim == 1 and bool((scales.isfinite() & (scales > 0)).all()), before)
        for given in after:
            linear, module = self._find(given)
            self._require((linear_shape(module) or (0, 0))[1] == len(scales), given)
            self.steps[linear, "weight"].append(partial(torch.mul, other=scales))
        path, module = self._find(before)
        if getattr(module, "weight", None) is None:
            self._require(path not in self.activations and not any(module.parameters()), before)
            self.activations[path] = linear, scales
            return
        shape = linear_shape(module)
        self._require(shape[0] >= len(scales) if shape else module.weight.shape == scales.shape, before)
        # A fused layer's values come last.
        divisors = torch.cat([torch.ones(shape[0] - len(scales)), scales]) if shape else scales
        offset = 0 if shape else int(adds_one(module))
        self.steps[path, "weight"].append(lambda w: (w + offset) / (divisors[:, None] if shape else divisors) - offset)
        self.steps[path, "bias"].append(partial(torch.div, other=divisors))

    def _clip(self, given: str, limits: torch.Tensor) -> None:
        path, module = self._find(given)
        outputs, inputs = linear_shape(module) or (0, 0)
        self._require(limits.ndim == 3 and (len(limits), limits.shape[2]) == (outputs, 1), given)
        self._require(limits.numel() > 0 and inputs % limits.shape[1] == 0 and bool((limits >= 0).all()), given)
        self.group_sizes.add(inputs // limits.shape[1])
        self.steps[path, "weight"].append(
            lambda w: w.unflatten(1, (limits.shape[1], -1)).clamp(-limits, limits).flatten(1)
        )

    def _find(self, given: str) -> tuple[str, Any]:
        if (path := self.index.find(given)) is None:
            raise BadFileError(f"{self._name} changes {given}, which this model does not have. {_CURE}")
        return path, self._skeleton.get_submodule(path)

    def _require(self, condition: bool, path: str) -> None:
        if not condition:
            raise BadFileError(f"What {self._name} has for {path} does not fit this model. {_CURE}")


def _block_of(path: str, blocks: tuple[str, ...]) -> str:
    return next(block for block in blocks if path.startswith(block))


def _packed(path: str, weight: torch.Tensor, group_size: int) -> _Tensors:
    """Round and pack a matrix on llm-awq's grid, which runs from each group's least weight to its greatest."""
    groups = weight.unflatten(1, (-1, group_size))
    lowest, highest = groups.aminmax(dim=2, keepdim=True)
    scales = (highest - lowest).clamp(min=1e-5) / _TOP
    zeros = (-(lowest / scales).round()).clamp(0, _TOP)
    codes = ((groups / scales).round() + zeros).clamp(0, _TOP).flatten(1).to(torch.uint8).numpy()
    layer = PackedLayer(path, Layout.GEMM, len(weight), weight.shape[1], 4, group_size)
    grid = Grid(4, scales[..., 0].numpy(), zeros[..., 0].numpy(), np.arange(layer.inputs, dtype=np.int32) // group_size)
    for part, values in (standard_grid(layer, grid) | {"qweight": standard_codes(layer, codes)}).items():
        yield f"{path}.{part}", torch.tensor(values, dtype=torch.float16 if part == "scales" else None)
