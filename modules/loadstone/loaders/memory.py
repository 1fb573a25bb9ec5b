"""Fits the context and the GPU's share to the memory that is free. Pure arithmetic."""

from collections.abc import Sequence

from loadstone.catalog.entry import ModelEntry
from loadstone.catalog.hardware import Gpu
from loadstone.errors import LoadError
from loadstone.units import GIB, MIB, format_bytes

DEFAULT_CONTEXT_CAP = 8192
_UNSTATED_CONTEXT = 2048
_SMALLEST_FITTED_CONTEXT = 1024
WORKING_MEMORY = 512 * MIB
GPU_HEADROOM = 1 * GIB  # the driver's own share, and the buffers of one step


def wanted_context(entry: ModelEntry, requested: object) -> int:
    if not isinstance(requested, int):
        return min(entry.context_length or _UNSTATED_CONTEXT, DEFAULT_CONTEXT_CAP)
    if entry.context_length and requested > entry.context_length:
        raise LoadError(
            f"context_length is {requested:,}, but {entry.name} was made for at most {entry.context_length:,} tokens. "
            "Lower it, or leave it unset."
        )
    return requested


def fit_context(entry: ModelEntry, requested: object, value_bytes: int, spare: int) -> tuple[int, list[str]]:
    """`spare` is the memory left beside the weights. A length that the user gave is never lowered."""
    length = wanted = wanted_context(entry, requested)
    per_token = entry.cache_values_per_token * value_bytes
    while requested is None and length > _SMALLEST_FITTED_CONTEXT and length * per_token > spare:
        length = max(_SMALLEST_FITTED_CONTEXT, length // 2)
    if length == wanted:
        return length, []
    return length, [
        f"The context is {length:,} tokens, not {wanted:,}: that would take {format_bytes(wanted * per_token)}, "
        f"and {format_bytes(max(spare, 0))} is free beside the weights."
    ]


def usable_gpu_memory(gpus: Sequence[Gpu]) -> int:
    return sum(max(0, gpu.free_memory - GPU_HEADROOM) for gpu in gpus)


def fit_gpu_layers(entry: ModelEntry, weight_bytes: int, context_length: int, gpus: Sequence[Gpu]) -> int:
    """How many layers, with their share of a 16-bit cache, fit. -1 is all of them."""
    needed = weight_bytes + 2 * entry.cache_values_per_token * context_length
    usable = usable_gpu_memory(gpus)
    return -1 if needed <= usable else entry.layers * usable // needed
