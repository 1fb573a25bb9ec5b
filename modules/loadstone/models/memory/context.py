"""Chooses the context's length."""

from collections.abc import Callable
from typing import TypeVar

from loadstone.errors import LoadError
from loadstone.models.catalog.entry import ModelEntry
from loadstone.runtimes.placement import MemoryPlan

T = TypeVar("T")

DEFAULT_CONTEXT_CAP = 8192
_UNSTATED_CONTEXT = 2048
_SMALLEST_FITTED_CONTEXT = 1024


def wanted_context(entry: ModelEntry, requested: object) -> int:
    if not isinstance(requested, int):
        return min(entry.context_length or _UNSTATED_CONTEXT, DEFAULT_CONTEXT_CAP)
    if entry.context_length and requested > entry.context_length:
        raise LoadError(
            f"context_length is {requested:,}, but {entry.name} was made for at most {entry.context_length:,} tokens. "
            "Lower it, or leave it unset."
        )
    return requested


def fit_context(
    entry: ModelEntry, requested: object, place: Callable[[int], tuple[MemoryPlan, T]]
) -> tuple[MemoryPlan, T, list[str]]:
    """The longest that fits, and keeps the plan off the disk if any does. A requested one is never lowered."""
    lengths = [wanted := wanted_context(entry, requested)]
    while requested is None and lengths[-1] > _SMALLEST_FITTED_CONTEXT:
        lengths.append(max(_SMALLEST_FITTED_CONTEXT, lengths[-1] // 2))
    placed = [place(length) for length in lengths]
    fitting = [one for one in placed if not one[0].overdrawn] or placed[-1:]
    plan, result = next((one for one in fitting if not one[0].at("disk").total), fitting[0])
    note = f"The context is {plan.context_length:,} tokens, not {wanted:,}, to save memory."
    return plan, result, [note] if plan.context_length < wanted else []
