"""Keys and values as 8-bit codes, on a calibrated grid for each channel of each head."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from loadstone.errors import LoadError

_MARGIN = 1.25  # other text goes somewhat beyond what was seen, and what is out of range is clamped


@dataclass(frozen=True)
class Grid:
    """value = code * step + middle. Both are [1, heads, 1, width]."""

    step: torch.Tensor
    middle: torch.Tensor

    def codes(self, values: torch.Tensor) -> torch.Tensor:
        return (values - self.middle).div_(self.step).round_().clamp_(-128, 127).to(torch.int8)

    def values(self, codes: torch.Tensor) -> torch.Tensor:
        return codes * self.step + self.middle


class CacheGrids:
    def __init__(self, folder: Path, layers: int) -> None:
        try:
            kinds = [torch.load(folder / f"{kind}_stats.pth", "cpu", weights_only=True) for kind in ("key", "value")]
            self._ranges = [[*zip(kind["min"].values(), kind["max"].values(), strict=True)] for kind in kinds]
        except Exception:  # torch raises whatever its unpickler does
            self._ranges = [[]]
        if any(len(kind) != layers for kind in self._ranges):
            raise LoadError(f"The calibration in {folder} is damaged. Calibrate the model again.")
        self.of = cache(self._of)

    def _of(self, layer: int, device: torch.device) -> tuple[Grid, ...]:
        """The keys' and the values'."""
        ranges = [[end.to(device).float()[None, :, None] for end in kind[layer]] for kind in self._ranges]
        return tuple(Grid(((high - low) * _MARGIN / 255).clamp(min=1e-6), (high + low) / 2) for low, high in ranges)
