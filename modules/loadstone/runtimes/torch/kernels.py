"""GPTQModel's kernels. Each is tried against the unpacked weights before it is trusted with a kind of layer."""

import traceback
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from gptqmodel.utils.importer import select_quant_linear
from gptqmodel.utils.model import gptqmodel_post_init
from numpy.typing import NDArray

from loadstone.formats.packed.layer import Grid, PackedLayer
from loadstone.formats.packed.reading import read_codes
from loadstone.formats.packed.standard import fills_whole_words, standard_grid
from loadstone.formats.weights import WeightReader

_LARGEST_ERROR = 0.03  # relative. bfloat16's rounding gives under 0.01, and a wrong layout about 1


class Kernels:
    def __init__(self, reader: WeightReader, device: torch.device, dtype: torch.dtype) -> None:
        self._reader, self._device, self._dtype = reader, device, dtype
        self._chosen: dict[object, type | None] = {}
        self._act_order = False

    def choose(self, layer: PackedLayer, grid: Grid) -> type | None:
        """The fastest kernel that computes this kind of layer rightly."""
        if not (grid.zeros_are_codes and fills_whole_words(layer)):
            return None
        kind = (layer.layout, layer.outputs, layer.inputs, *_contract(layer, grid).values())
        if kind not in self._chosen:
            self._chosen[kind] = next((k for k in self._candidates(layer, grid) if self._works(k, layer, grid)), None)
        return self._chosen[kind]

    def build(self, kernel: type, layer: PackedLayer, grid: Grid, bias: torch.Tensor | None) -> Any:
        contract = _contract(layer, grid)
        self._act_order |= contract["desc_act"]
        module = kernel(
            **contract, in_features=layer.inputs, out_features=layer.outputs, bias=bias is not None,
            pack_dtype=torch.int32, register_buffers=True,
        )  # fmt: skip
        arrays: dict[str, NDArray[Any]] = standard_grid(layer, grid) | {"qweight": self._words(layer)}
        state = {name: torch.tensor(values) for name, values in arrays.items()}
        module.load_state_dict(state | ({} if bias is None else {"bias": bias}), strict=False)
        if hasattr(module, "qzero_format"):
            module.qzero_format(2)
        return module.to(self._device).eval()

    def finish(self, model: Any) -> None:
        gptqmodel_post_init(model, use_act_order=self._act_order)

    def _words(self, layer: PackedLayer) -> NDArray[Any]:
        rewritten = f"{layer.path}.standard"
        return self._reader.read(rewritten if rewritten in self._reader.tensors else f"{layer.path}.qweight")

    def _candidates(self, layer: PackedLayer, grid: Grid) -> list[type]:
        method, formats = ("awq", ["gemm"]) if layer.layout.method == "awq" else ("gptq", ["gptq", "gptq_v2"])
        found: list[type] = []
        for name in formats:
            with suppress(ValueError, NotImplementedError):  # its ways to say that no kernel applies
                found += select_quant_linear(
                    **_contract(layer, grid), device=self._device, format=name, quant_method=method,
                    pack_dtype=torch.int32, dtype=self._dtype, multi_select=True,
                )  # fmt: skip
        return list(dict.fromkeys(found))

    def _works(self, kernel: type, layer: PackedLayer, grid: Grid) -> bool:
        inputs = torch.randn(1, 2, layer.inputs, generator=torch.Generator().manual_seed(0)).to(self._dtype)
        rows = np.linspace(0, layer.outputs - 1, 256).astype(np.intp)
        wanted = inputs.float() @ torch.tensor(grid.rows(rows).weights(read_codes(layer, self._reader)[rows])).T
        try:
            trial = torch.nn.Sequential(self.build(kernel, layer, grid, None))
            self.finish(trial)
            with torch.inference_mode():
                found = trial(inputs.to(self._device)).float().cpu()[..., rows]
        except Exception:  # a kernel may fail to compile, or refuse this shape, in any way
            traceback.print_exc()
            return False
        return bool((found - wanted).norm() <= _LARGEST_ERROR * wanted.norm())


def _contract(layer: PackedLayer, grid: Grid) -> dict[str, Any]:
    size = -1 if grid.group_size == layer.inputs else grid.group_size
    return {"bits": layer.bits, "group_size": size, "desc_act": not grid.in_order, "sym": grid.symmetric}
