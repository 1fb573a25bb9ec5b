"""A checkpoint's tensors by name, whatever files they are in."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from loadstone.formats.pickle_header import is_torch_file, read_pickle_header
from loadstone.formats.safetensors_header import is_safetensors, read_safetensors_header
from loadstone.formats.signatures import first_bytes
from loadstone.formats.tensors import TensorInfo


def list_tensors(paths: Iterable[Path]) -> dict[str, TensorInfo]:
    """Reads headers only."""
    tensors: dict[str, TensorInfo] = {}
    for path in paths:
        start = first_bytes(path)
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
    state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True, mmap=start.startswith(b"PK"))
    return state


class WeightReader:
    """Reads one tensor at a time. Only pickle files make it import torch."""

    def __init__(self, tensors: Mapping[str, TensorInfo]) -> None:
        if any(info.dtype == "bfloat16" for info in tensors.values()):
            import ml_dtypes  # noqa: F401 (teaches NumPy, and so safetensors, about bfloat16; it takes over a second)
        self.tensors = tensors
        self._open_pickle: tuple[Path, dict[str, Any]] | None = None

    def read(self, name: str) -> NDArray[Any]:
        path = self.tensors[name].path
        if not is_safetensors(first_bytes(path)):
            return self._read_pickled(path, name)
        # Opened anew each time, so that the pages of tensors already read leave this process.
        with safe_open(path, framework="numpy") as file:
            return np.asarray(file.get_tensor(name))

    def _read_pickled(self, path: Path, name: str) -> NDArray[Any]:
        import torch

        if self._open_pickle is None or self._open_pickle[0] != path:
            self._open_pickle = None  # frees the last shard before the next one is read
            self._open_pickle = path, load_torch_file(path)
        tensor = self._open_pickle[1][name].detach()
        if tensor.dtype == torch.bfloat16:
            return np.asarray(tensor.view(torch.int16).numpy().view("bfloat16"))
        return np.asarray(tensor.numpy())
