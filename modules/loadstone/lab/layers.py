"""The types that pass between a calibration and its worker: how to export scales, and each layer's summary."""

from dataclasses import dataclass

OUTLIER_FACTOR = 10  # times the median channel of the same input


@dataclass(frozen=True)
class Export:
    """The form of the scales for other engines."""

    bits: int
    symmetric: bool
    ranks: int


@dataclass(frozen=True)
class Layer:
    path: str
    largest_input: float  # of the channels of its linear layers, each at its largest
    median_input: float
    outlier_share: float
    keys: tuple[float, float] | None  # the least and the greatest
    values: tuple[float, float] | None
