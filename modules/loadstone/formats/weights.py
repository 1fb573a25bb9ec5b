"""A checkpoint's tensors by name, whatever files they are in."""

import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from loadstone.formats.flexgen_folder import is_npy, read_npy_header, tensor_name
from loadstone.formats.pickle_header import is_torch_file, read_pickle_header
from loadstone.formats.safetensors_header import is_safetensors, read_safetensors_header
from loadstone.formats.signatures import first_bytes
from loadstone.formats.tensors import TensorInfo
from loadstone.units import MIB

# A mapped file's pages stay in the process until it is closed, so it is opened anew after this much has been read.
_BYTES_PER_OPENING = 32 * MIB


def list_tensors(paths: Iterable[Path]) -> dict[str, TensorInfo]:
    """Reads headers only."""
    tensors: dict[str, TensorInfo] = {}
    for path in paths:
        start = first_bytes(path)
        if is_npy(start) or path.suffix in (".weight", ".bias"):
            tensors[tensor_name(path.name)] = read_npy_header(path)[0]
            continue
        # The suffix only chooses the wording of the error for a file that is neither.
        safetensors = is_safetensors(start) or (path.suffix.lower() == ".safetensors" and not is_torch_file(start))
        tensors |= read_safetensors_header(path) if safetensors else read_pickle_header(path)
    return tensors


def load_torch_file(path: Path) -> dict[str, Any]:
    """Every tensor of one file, memory-mapped where its format allows. Imports torch."""
    import torch
    from safetensors.torch import load_file

    start = first_bytes(path)
    if is_safetensors(start):
        return dict(load_file(path))
    if is_npy(start):
        return {tensor_name(path.name): torch.from_numpy(np.load(path, allow_pickle=False)).contiguous()}
    state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True, mmap=start.startswith(b"PK"))
    return state


def read_small_tensors(tensors: Mapping[str, TensorInfo]) -> dict[str, Any]:
    """Integers that belong in a header, as lists. Only from safetensors files, which need no torch."""
    values: dict[str, Any] = {}
    for path in {info.path for info in tensors.values()}:
        if is_safetensors(first_bytes(path)):
            wanted = [n for n, info in tensors.items() if info.path == path and info.dtype in ("int32", "int64")]
            with safe_open(path, framework="numpy") as file:
                values |= {name: file.get_tensor(name).tolist() for name in wanted if tensors[name].elements <= 8}
    return values


class WeightReader:
    """Reads one tensor at a time. Only pickle files make it import torch."""

    def __init__(self, tensors: Mapping[str, TensorInfo]) -> None:
        if any(info.dtype == "bfloat16" for info in tensors.values()):
            import ml_dtypes  # noqa: F401 (teaches NumPy, and so safetensors, about bfloat16; it takes over a second)
        self.tensors = tensors
        self._path: Path | None = None
        self._fetch: Callable[[str], NDArray[Any]] = dict[str, NDArray[Any]]().__getitem__
        self._budget = 0.0

    def read(self, name: str) -> NDArray[Any]:
        path = self.tensors[name].path
        if path != self._path or self._budget <= 0:
            self.close()
            if is_npy(start := first_bytes(path)):
                return np.asarray(np.load(path, allow_pickle=False))
            self._fetch = safe_open(path, framework="numpy").get_tensor if is_safetensors(start) else _unpickled(path)
            # The format of before torch 1.6 cannot be mapped. It is read whole, once.
            self._path = path
            self._budget = _BYTES_PER_OPENING if is_safetensors(start) or start.startswith(b"PK") else math.inf
        values = self._fetch(name)
        self._budget -= values.nbytes
        if self._budget <= 0:
            self.close()
        return values

    def close(self) -> None:
        self._path, self._fetch = None, dict[str, NDArray[Any]]().__getitem__


def _unpickled(path: Path) -> Callable[[str], NDArray[Any]]:
    import torch

    state = load_torch_file(path)

    def fetch(name: str) -> NDArray[Any]:
        tensor = state[name].detach()
        if tensor.dtype == torch.bfloat16:
            return np.asarray(tensor.view(torch.int16).numpy().view("bfloat16"))
        return np.asarray(tensor.numpy())

    return fetch
