"""Fits a long chat into the context: the system text stays, and the oldest turns go."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache

from loadstone.chat.templates import Turn
from loadstone.engine.messages import Request

_USUAL_REPLY = 1024
# Dropping a turn changes every position after it, which empties the prefix cache. So drop many, seldom.
_FILL_AFTER_DROP = 0.6


def fit_chat(
    turns: Sequence[Turn], build: Callable[[Sequence[Turn]], Request], context_length: int, dropped_before: int
) -> tuple[Request, int]:
    """The request, and how many of the oldest messages it leaves out. It may still be too long to run."""
    system = list(turns[:1]) if turns and turns[0].role == "system" else []
    rest = turns[len(system) :]

    @cache
    def without(count: int) -> Request:
        return build([*system, *rest[count:]])

    starts = [index for index, turn in enumerate(rest) if turn.role == "user" and index > 0]
    budget = context_length - min(without(0).max_tokens or _USUAL_REPLY, context_length // 4)
    if without(0).length <= budget or not starts:
        return without(0), 0
    if dropped_before in starts and budget * _FILL_AFTER_DROP / 2 <= without(dropped_before).length <= budget:
        return without(dropped_before), dropped_before
    first_small = bisect_left(starts, True, key=lambda count: without(count).length <= budget * _FILL_AFTER_DROP)
    count = starts[min(first_small, len(starts) - 1)]
    # One long message can leave the rest far below the mark. Keep it if it fits at all.
    if first_small > 0 and without(count).length < budget * _FILL_AFTER_DROP / 2:
        longer = starts[first_small - 1]
        count = longer if without(longer).length <= budget else count
    return without(count), count
