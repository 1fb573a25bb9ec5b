"""Fits a long prompt into the context: a chat loses its oldest turns, but not its system text, and a text its start."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from typing import Protocol, TypeVar

from loadstone.engine.request import Request
from loadstone.message import Message
from loadstone.models.model import Model

_USUAL_REPLY = 1024
# Dropping a turn changes every position after it, which empties the prefix cache. So drop many, seldom.
FILL_AFTER_DROP = 0.6
_FIRST_TRY = 32  # exchanges


class _Built(Protocol):
    @property
    def request(self) -> Request: ...


Prompt = TypeVar("Prompt", bound=_Built)


def prompt_budget(context_length: int, max_tokens: int | None) -> int:
    return context_length - min(max_tokens or _USUAL_REPLY, context_length // 4)


def fit_chat(
    messages: Sequence[Message], build: Callable[[Sequence[Message]], Prompt], budget: int, dropped_before: int
) -> tuple[Prompt, int]:
    """The prompt, and how many of the oldest messages it leaves out. It may still be too long to run."""
    system = list(messages[:1]) if messages and messages[0].role == "system" else []
    rest = messages[len(system) :]

    @cache
    def without(count: int) -> Prompt:
        return build([*system, *rest[count:]])

    def length(count: int) -> int:
        return without(count).request.length

    starts = [
        index for index, message in enumerate(rest) if message.role == "user" and not message.result and index > 0
    ]
    # From the end, in ever larger steps, so that the work depends on the context and not on the chat.
    kept = max(_FIRST_TRY, 2 * sum(start >= dropped_before > 0 for start in starts))
    while kept < len(starts) and length(starts[-kept]) <= budget:
        kept *= 2
    if not starts or (kept >= len(starts) and length(0) <= budget):
        return without(0), 0
    starts = starts[-kept:]
    if dropped_before in starts and budget * FILL_AFTER_DROP / 2 <= length(dropped_before) <= budget:
        return without(dropped_before), dropped_before
    first_small = bisect_left(starts, True, key=lambda count: length(count) <= budget * FILL_AFTER_DROP)
    count = starts[min(first_small, len(starts) - 1)]
    # One long message can leave the rest far below the mark. Keep it if it fits at all.
    if first_small > 0 and length(count) < budget * FILL_AFTER_DROP / 2:
        longer = starts[first_small - 1]
        count = longer if length(longer) <= budget else count
    return without(count), count


def fit_text(model: Model, text: str, budget: int) -> tuple[tuple[int, ...], int]:
    """The tokens of as much of its end as fits, and how many are left out. Those far before it are only estimated."""
    end = text[-2 * model.most_counted :]
    while len(tokens := model.encode(end)) <= 2 * budget and len(end) < len(text):
        end = text[-2 * len(end) :]
    if not 0 < (excess := len(tokens) - budget) < len(tokens) - 1:
        return tokens, 0
    first = tokens[:1] if tokens[0] == model.tokenizer.automatic_bos else ()
    return first + tokens[len(first) + excess :], excess + len(tokens) * (len(text) - len(end)) // len(end)
