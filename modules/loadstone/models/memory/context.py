"""Chooses the context's length."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import TypeVar

from loadstone.errors import LoadError
from loadstone.models.catalog.entry import ModelEntry
from loadstone.runtimes.placement import MemoryPlan

T = TypeVar("T")
Placed = tuple[MemoryPlan, T]

DEFAULT_CONTEXT_CAP = 32768
_WORTH_ANY_RAM = 8192
_WORTH_GPU_LAYERS = 4096
_STEP = 1024  # and the shortest that is chosen
_UNSTATED_CONTEXT = 2048
_MODEST_SHARE = 1 / 4  # of the RAM that the shorter plan leaves


def wanted_context(entry: ModelEntry, requested: object) -> int:
    if not isinstance(requested, int):
        return min(entry.context_length or _UNSTATED_CONTEXT, entry.modelfile.context_length or DEFAULT_CONTEXT_CAP)
    if entry.context_length and requested > entry.context_length:
        limit, cure = "was made for", "Lower it, or leave it unset."
        if entry.rope_scaling:
            limit, cure = "is scaled to", "Lower it, or raise rope_scale."
        elif entry.rope == "plain":
            cure = "Lower it, leave it unset, or set rope_scaling."
        raise LoadError(
            f"context_length is {requested:,}, but {entry.name} {limit} at most {entry.context_length:,} tokens. {cure}"
        )
    return requested


def keeps_the_gpus_part(shorter: Placed[T], longer: Placed[T]) -> bool:
    before, after = ([share for share in plan.shares if isinstance(share.place, int)] for plan, _ in (shorter, longer))
    keeps_weights = sum(share.weights for share in after) >= sum(share.weights for share in before)
    return keeps_weights and sum(share.cache for share in after) >= sum(share.cache for share in before)


def fit_context(
    entry: ModelEntry,
    requested: object,
    place: Callable[[int], Placed[T]],
    is_as_fast: Callable[[Placed[T], Placed[T]], bool] = keeps_the_gpus_part,
) -> tuple[MemoryPlan, T, list[str]]:
    """The longest that costs no speed and a modest share of RAM. One that is asked for is taken as it is."""
    wanted, place = wanted_context(entry, requested), cache(place)
    if requested is not None or (entry.modelfile.context_length and not place(wanted)[0].overdrawn):
        return *place(wanted), []
    base = _fitted(min(wanted, _WORTH_GPU_LAYERS), place)

    def costs_too_much(length: int) -> bool:
        shorter, longer = base[0], place(length)[0]
        # A cache that is on disk already may grow there as it would in RAM.
        may_use_disk = shorter.at("disk").cache and length <= _WORTH_ANY_RAM
        if longer.overdrawn or (longer.at("disk").total > shorter.at("disk").total and not may_use_disk):
            return True
        takes_much_ram = longer.at("cpu").spare < shorter.at("cpu").spare * (1 - _MODEST_SHARE)
        return (length > _WORTH_ANY_RAM and takes_much_ram) or not is_as_fast(base, place(length))

    lengths = [*range(base[0].context_length, wanted, _STEP), wanted]
    too_long = bisect_left(lengths, True, lo=1, key=costs_too_much) if costs_too_much(wanted) else len(lengths)
    plan, result = place(lengths[too_long - 1])
    note = f"The context is {plan.context_length:,} tokens, not {wanted:,}, to save memory."
    return plan, result, [note] if plan.context_length < wanted else []


def _fitted(length: int, place: Callable[[int], Placed[T]]) -> Placed[T]:
    """Halves the length where that makes the plan fit, or keeps it off the disk."""
    placed = [place(length)]
    while length > _STEP and (placed[-1][0].overdrawn or placed[-1][0].at("disk").total):
        placed.append(place(length := max(_STEP, length // 2)))
    fitting = [one for one in placed if not one[0].overdrawn] or placed[-1:]
    return next((one for one in fitting if not one[0].at("disk").total), fitting[0])
