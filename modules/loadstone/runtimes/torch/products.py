"""Ways to do a linear layer's product on a CPU. Which is fastest depends on the processor, so each is timed on it."""

import itertools
import math
import os
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from loadstone.engine.tuning.measured import Measured
from loadstone.hardware.system import others_cpu_seconds

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # of inputs [..., width], a weight and a bias

_MOST_ROWS, _TIMED_ROWS = (1, 6, 32), (1, 4, 16, 96)  # each range of tokens has its own way
_VALUES_AT_ONCE = 2**20  # of a weight, that are widened
_TIMED_VALUES, _TIMED_SHAPES = 2**21, 3  # of each of a model's commonest shapes
_SMALLEST_MODEL = 2**23  # weights. Below that, a product takes no time to speak of
_ROUNDS, _HOPELESS, _CLEAR_GAIN = 7, 2.0, 0.93
_SHORTEST_TRIAL = 0.2  # seconds. A round can take a millisecond, and one slow moment must not cover them all
_BACKGROUND = 0.4  # cores that other programs may use on a quiet machine

_plain: Product = torch.nn.functional.linear


def _split(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """MKL may multiply a few rows with one thread, but it spreads a batch of products over all."""
    rows, parts = (
        inputs.reshape(-1, weight.shape[1]),
        math.gcd(len(weight), 1 << (torch.get_num_threads() - 1).bit_length()),
    )
    result = torch.bmm(weight.unflatten(0, (parts, -1)), rows.T.expand(parts, -1, -1))
    return _finished(result.flatten(0, 1), inputs, bias)


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _onednn_transposed(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _finished(_onednn(weight, inputs.reshape(-1, weight.shape[1]).contiguous(), None), inputs, bias)


def _without_onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """PyTorch's own kernel for one row of 16-bit floats."""
    torch._C._set_mkldnn_enabled(False)
    try:
        return _plain(inputs, weight, bias)
    finally:
        torch._C._set_mkldnn_enabled(True)


def _widened(product: Product, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In float32, for a processor with no instructions for 16-bit floats."""
    count, rows = max(1, _VALUES_AT_ONCE // weight.shape[1]), inputs.reshape(-1, weight.shape[1]).float()
    result = inputs.new_empty(len(rows), len(weight))
    wide = rows.new_empty(min(count, len(weight)), weight.shape[1])
    for start in range(0, len(weight), count):
        part = slice(start, start + count)
        own_bias = None if bias is None else bias[part].float()
        result[:, part] = product(rows, wide[: len(weight) - start].copy_(weight[part]), own_bias)
    return result.view(*inputs.shape[:-1], -1)


def _finished(transposed: Tensor, inputs: Tensor, bias: Tensor | None) -> Tensor:
    result = transposed.T.contiguous().view(*inputs.shape[:-1], -1)
    return result if bias is None else result + bias


def products_for(dtype: torch.dtype) -> dict[str, Product]:
    """Some may not run on this machine."""
    if dtype == torch.float32:
        return {"plain": _plain, "split": _split, "onednn": _onednn, "onednn transposed": _onednn_transposed}
    return {
        "plain": _plain,
        "without onednn": _without_onednn,
        "widened": partial(_widened, _plain),
        "widened for onednn": partial(_widened, _onednn),
    }


def tune_products(model: Any, dtype: torch.dtype, measurements: Path | None = None) -> None:
    linears = [module for module in model.modules() if type(module) is torch.nn.Linear]
    by_shape = defaultdict[tuple[int, int], list[Tensor]](list)
    for module in linears:
        by_shape[module.out_features, module.in_features].append(module.weight)
    if sum(math.prod(shape) * len(weights) for shape, weights in by_shape.items()) < _SMALLEST_MODEL:
        return
    shapes = sorted(by_shape, key=lambda shape: (-len(by_shape[shape]), -math.prod(shape)))[:_TIMED_SHAPES]
    measured = Measured(measurements, torch.__version__, torch.get_num_threads(), dtype, shapes)
    products, names = products_for(dtype), measured.get("products", list) or []
    if len(names) != len(_TIMED_ROWS) or not all(str(name) in products for name in names):
        samples = [_samples(by_shape[shape], shape, dtype) for shape in shapes]
        started, others = time.perf_counter(), others_cpu_seconds()
        names = [_fastest(products, samples, rows) for rows in _TIMED_ROWS]
        spare_cores = max(0, (os.cpu_count() or 1) - torch.get_num_threads()) + _BACKGROUND
        # Beside a busy program, a way that leaves a core idle looks best. The next load then measures again.
        if others_cpu_seconds() - others <= spare_cores * (time.perf_counter() - started):
            measured.set("products", names)
    use_products(linears, dtype, [products[name] for name in names])


def use_products(linears: Sequence[Any], dtype: torch.dtype, chosen: Sequence[Product]) -> None:
    """One for each range of tokens."""

    def forward(self: Any, inputs: Tensor) -> Tensor:
        weight, bias = self._parameters["weight"], self._parameters["bias"]  # attributes are found only after a search
        if inputs.dtype != dtype or weight.dtype != dtype or not (count := inputs.numel() // self.in_features):
            return _plain(inputs, weight, bias)
        return chosen[bisect_left(_MOST_ROWS, count)](inputs, weight, bias)

    kind = type("TunedLinear", (torch.nn.Linear,), {"forward": forward})
    for module in linears:
        module.__class__ = kind
        if hasattr(module, "_old_forward"):  # accelerate's hook has wrapped the method that it found
            module._old_forward = partial(forward, module)


def _samples(weights: Sequence[Tensor], shape: tuple[int, int], dtype: torch.dtype) -> Iterator[Tensor]:
    """Another part of the model each time, so that it comes from RAM as in a real step, and not from a cache."""
    rows = min(shape[0], max(2, _TIMED_VALUES // shape[1] // 2 * 2))
    at_hand = [
        one for one in weights if one.is_cpu and one.dtype == dtype and one.shape == shape and one.is_contiguous()
    ]
    parts = [one[start : start + rows] for start in range(0, shape[0] - rows + 1, rows) for one in at_hand]
    return itertools.cycle(parts or [torch.full((rows, shape[1]), 0.01, dtype=dtype)])


@torch.inference_mode()
def _fastest(products: dict[str, Product], samples: Sequence[Iterator[Tensor]], rows: int) -> str:
    times: dict[str, list[float]] = {name: [] for name in products}
    begun = time.perf_counter()
    for number in itertools.count():
        for name in [*times]:
            weights, seconds = [next(own) for own in samples], math.inf
            inputs = [weight.new_full((1, rows, weight.shape[1]), 0.5) for weight in weights]
            for weight in weights:  # a mapped file's pages are brought in, and the caches left as they are
                weight.view(-1)[::1024].sum()
            with suppress(RuntimeError, AttributeError):  # this build or processor lacks it
                started = time.perf_counter()
                for own, weight in zip(inputs, weights, strict=True):
                    products[name](own, weight, None)
                seconds = (time.perf_counter() - started) * (_CLEAR_GAIN if name == "plain" else 1)
            times[name].append(seconds)
        spent = time.perf_counter() - begun
        if number and spent >= _SHORTEST_TRIAL / 4:  # the first round warms up
            best = min(map(min, times.values()))
            times = {name: own for name, own in times.items() if min(own) <= best * _HOPELESS}
        if len(times) == 1 or (number + 1 >= _ROUNDS and spent >= _SHORTEST_TRIAL):
            break
    return min(times, key=lambda name: sorted(times[name])[len(times[name]) // 3])
