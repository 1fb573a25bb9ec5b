"""The second plan, after memory ran out."""

from dataclasses import replace

from loadstone.errors import OutOfMemoryError
from loadstone.models.loaders.base import LoadContext
from loadstone.models.model import LoadPlan
from loadstone.units import format_bytes

_SHARE_KEPT = 0.7


def tightened(context: LoadContext, failed: LoadPlan, error: OutOfMemoryError) -> LoadContext:
    """Free memory has just proved a poor guide, so the caps come from what the failed plan was to take."""
    shares = [one for one in failed.memory.shares if one.total and one.place != "disk"]
    short = [one for one in shares if (one.place != "cpu") == error.on_gpu] or shares
    return replace(context, tighter={one.place: int(one.total * _SHARE_KEPT) for one in short})


def as_second_try(load_plan: LoadPlan, failed: LoadPlan) -> LoadPlan:
    before, after = (
        format_bytes(sum(share.total for share in one.memory.shares if share.place != "disk"))
        for one in (failed, load_plan)
    )
    changed = f", of {after} in the place of {before}" if before != after else ""
    note = f"Memory ran out with the first plan, so this is a smaller one{changed}."
    return replace(load_plan, notes=(note, *load_plan.notes), second_try=True)
