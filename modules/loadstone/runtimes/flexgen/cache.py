"""Moves a layer's keys and values out of the way between its turns: to RAM, or to a file."""

import copy
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from loadstone.runtimes.placement import Tier
from loadstone.runtimes.torch.files import map_file, write_tensor

_PARTS = ("keys", "values")


class ParkedCache:
    """What is moved out stays a tensor in transformers' own cache, which can truncate it. A file is mapped."""

    def __init__(self, tiers: Sequence[Tier], device: torch.device, scratch: Path) -> None:
        self._device, self._scratch = device, scratch
        here = "cpu" if device.type == "cpu" else "gpu"
        self._tiers = {layer: tier for layer, tier in enumerate(tiers) if tier != here}

    @property
    def moves_anything(self) -> bool:
        return bool(self._tiers)

    def bring(self, cache: Any, layer: int) -> None:
        for owner, part, tensor in self._tensors(cache, layer):
            setattr(owner, part, tensor.to(self._device))

    def park(self, cache: Any, layer: int, sequence: int, kept: int, length: int) -> None:
        """Of its `length` positions, the first `kept` were moved out before."""
        for owner, part, tensor in self._tensors(cache, layer):
            if self._tiers[layer] == "cpu":
                setattr(owner, part, tensor.cpu())
                continue
            # By position, so that a step only adds to the file. A sliding window has to be written whole.
            rows, path = tensor.movedim(-2, 0), self._path(sequence, layer, part)
            start = kept if len(rows) == length and path.exists() else 0
            write_tensor(rows[start:], path, start * rows[0].nbytes)
            setattr(owner, part, _mapped_like(tensor, path))

    def copy(self, cache: Any, source: int, target: int) -> Any:
        copies = {}
        for layer in self._on_disk():
            for _, part, tensor in self._tensors(cache, layer):
                if (path := self._path(source, layer, part)).exists():
                    copies[id(tensor)] = _mapped_like(tensor, shutil.copyfile(path, self._path(target, layer, part)))
        return copy.deepcopy(cache, copies)

    def forget(self, sequence: int) -> None:
        for layer in self._on_disk():
            for part in _PARTS:
                self._path(sequence, layer, part).unlink(missing_ok=True)

    def forget_windows(self, cache: Any, sequence: int) -> None:
        """After they have been replaced from a checkpoint. Their files hold later positions."""
        for layer in self._on_disk():
            for owner, part, _ in self._tensors(cache, layer):
                if owner.is_sliding:
                    self._path(sequence, layer, part).unlink(missing_ok=True)

    def _on_disk(self) -> list[int]:
        return [layer for layer, tier in self._tiers.items() if tier == "disk"]

    def _tensors(self, cache: Any, layer: int) -> Iterator[tuple[Any, str, torch.Tensor]]:
        """A recurrent layer has none. Its state is small, and does not grow."""
        if layer in self._tiers and layer < len(layers := getattr(cache, "layers", ())):
            for part in _PARTS:
                if isinstance(tensor := getattr(layers[layer], part, None), torch.Tensor) and tensor.numel():
                    yield layers[layer], part, tensor

    def _path(self, sequence: int, layer: int, part: str) -> Path:
        return self._scratch / f"{part}-{sequence}-{layer}"


def _mapped_like(tensor: torch.Tensor, path: Path) -> torch.Tensor:
    return map_file(path, tensor.movedim(-2, 0)).movedim(0, -2)
