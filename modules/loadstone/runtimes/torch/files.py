"""Single tensors to and from files, without holding on to the rest of the file."""

import mmap
import sys
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from loadstone.errors import BadFileError
from loadstone.formats.extents import Extent
from loadstone.formats.tensors import TensorInfo
from loadstone.process.scratch import cannot_write

warnings.filterwarnings("ignore", "The given buffer is not writable")


class Deferred:
    """Stands for a tensor in a state dict. transformers indexes it when its turn comes, as it would a file's slice."""

    def __init__(self, make: Callable[[Extent], torch.Tensor], extent: Extent) -> None:
        self._make, self._extent = make, extent

    def is_floating_point(self) -> bool:
        return "float" in self._extent.info.dtype

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._make(self._extent)[index]


def read_tensor(extent: Extent) -> torch.Tensor:
    return read_into(torch.empty(extent.info.size, dtype=torch.uint8), extent)


def read_into(data: torch.Tensor, extent: Extent) -> torch.Tensor:
    info = extent.info
    with open_extent(extent) as file:
        file.seek(extent.offset)
        if file.readinto(data.numpy()) < info.size:
            raise _changed(info.path)
    return typed(data, info)


def map_tensor(extent: Extent, *, writable: bool = False) -> torch.Tensor:
    """Its pages leave the process with it. Writing to it never reaches the file."""
    return view_of(map_extent(extent, mmap.ACCESS_COPY if writable else mmap.ACCESS_READ), extent)


def map_file(path: Path, like: torch.Tensor) -> torch.Tensor:
    return map_tensor(Extent(_info(like, path), 0))


def map_extent(extent: Extent, access: int) -> mmap.mmap:
    lead = extent.offset % mmap.ALLOCATIONGRANULARITY
    with open_extent(extent) as file:
        try:
            return mmap.mmap(file.fileno(), lead + extent.info.size, access=access, offset=extent.offset - lead)
        except ValueError:
            raise _changed(extent.info.path) from None


def view_of(mapping: mmap.mmap, extent: Extent) -> torch.Tensor:
    lead = extent.offset % mmap.ALLOCATIONGRANULARITY
    return typed(torch.frombuffer(mapping, dtype=torch.uint8, offset=lead), extent.info)


def write_tensor(tensor: torch.Tensor, path: Path, offset: int | None = None) -> Extent:
    """At `offset`, or else at the file's end."""
    data = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    try:
        with path.open("r+b" if path.exists() else "wb") as file:
            offset = file.seek(-(-file.seek(0, 2) // 64) * 64 if offset is None else offset)
            file.write(data)
    except OSError as error:
        raise cannot_write(path.parent.parent, error.strerror) from None
    return Extent(_info(tensor, path), offset)


@cache
def allow_many_mappings() -> None:
    """Each holds a file descriptor, and macOS starts a process with 256 of those."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = 10240 if sys.platform == "darwin" else 65536
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most if hard < 0 else min(hard, most)), hard))


def _info(tensor: torch.Tensor, path: Path) -> TensorInfo:
    return TensorInfo(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), path)


def typed(data: torch.Tensor, info: TensorInfo) -> torch.Tensor:
    return data.view(getattr(torch, info.dtype)).view(info.shape)


def open_extent(extent: Extent) -> Any:
    try:
        return extent.info.path.open("rb")
    except FileNotFoundError:
        raise _changed(extent.info.path) from None


def _changed(path: Path) -> BadFileError:
    return BadFileError(f"{path.name} has been changed or removed since the model was chosen. Load the model again.")
