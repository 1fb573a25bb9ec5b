"""Finds where a later prompt is likely to branch off a chat's, for a model that can only go back to a checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from loadstone.engine.request import Request
from loadstone.message import Message
from loadstone.models.model import Model


def with_boundaries(
    model: Model, request: Request, text: str, messages: Sequence[Message], dropped: int, count: Callable[[str], int]
) -> Request:
    """A new chat differs from the user's first message on, and an edit from the last.

    `text` is the rendered chat, which leaves out the `dropped` oldest messages after the system text. `count` gives
    the tokens of a start of it.
    """
    if not (model.capabilities.tokenizer and model.runtime.checkpoint_bytes):
        return request
    if request.length > model.runtime.context_length:  # it will be refused
        return request
    opening = [message for message in messages[:1] if message.role == "system"]
    starts = user_offsets(text, [*opening, *messages[len(opening) + dropped :]])
    embeds = sum(map(len, request.embeds))
    # The token before a message may join with its first word.
    lengths = (max(0, count(text[:offset]) - 1) for offset in sorted({*starts[:1], *starts[-1:]}))
    return replace(request, boundaries=tuple(embeds + length for length in lengths))


def user_offsets(text: str, messages: Sequence[Message]) -> list[int]:
    """Where the words of each of the user's messages begin. If the template has them too, that is a little early."""
    offsets, end = [], 0
    for message in messages:
        content = message.content.strip()
        if (start := text.find(content, end)) < 0:  # the template has changed it
            continue
        end = start + len(content)
        if message.role == "user" and not message.result:
            offsets.append(start)
    return offsets
