"""Stored messages as the model is given them, and what becomes of a reply's tool calls when its text changes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from loadstone.chat.sight import pictures_in
from loadstone.chat.store.records import StoredMessage
from loadstone.generation.tool_use import PictureReader, ToolUse, reply_turns
from loadstone.message import Message, Text

_UNSEEN = "[A picture that you cannot see]"
_UNFINISHED = "[Stopped]"


def turns_of(past: Sequence[StoredMessage], picture: PictureReader, *, sees: bool) -> list[Message]:
    """A reply that has used tools is several: each call, its result, and the rest."""
    messages: list[Message] = []
    for stored in past:
        if stored.role == "assistant":
            uses = ToolUse.all_in(stored.details)
            messages += reply_turns(stored.own_words, uses, len(messages), picture if sees else None)
            if messages and messages[-1].result:  # Mistral's templates and servers refuse a user's turn after a result
                messages.append(Message("assistant", _UNFINISHED))
            continue
        digests, text = pictures_in(stored.details), stored.for_model
        if not sees and stored is not past[-1]:  # the last keeps its pictures, and so is refused
            digests, text = [], "\n".join(filter(None, [*(_UNSEEN for _ in digests), text]))
        if text or digests:
            messages.append(Message("user", parts=[*map(picture, digests), Text(text)]))
    return messages


def shown_count(messages: Sequence[Message], turns: int) -> int:
    """How many of the chat's own messages its first `turns` turns make up. System text is not counted."""
    return sum(not one.is_tool_turn for one in [one for one in messages if one.role != "system"][:turns])


def turn_count(messages: Sequence[Message], shown: int) -> int:
    """How many turns the chat's first `shown` messages make up, or 0 if it has no message after them."""
    places = [at for at, one in enumerate(messages) if not one.is_tool_turn]
    return places[shown] if 0 < shown < len(places) else 0


def calls_carried_on(reply: StoredMessage, text: str) -> dict[str, Any]:
    """The details of a version that begins with `text`. The calls within that are not made again.

    One that was never approved is left out, so that the model asks anew.
    """
    same = _same_start(reply.own_words, text)
    return _details([use for use in ToolUse.all_in(reply.details) if use.at <= same and use.status != "waiting"])


def calls_after_edit(reply: StoredMessage, text: str) -> dict[str, Any]:
    """The details of a version that says `text`. Each call keeps its place among the words that have stayed."""
    old = reply.own_words
    start = _same_start(old, text)
    end = _same_start(old[start:][::-1], text[start:][::-1])

    def moved(use: ToolUse) -> ToolUse:
        return use if use.at <= start else replace(use, at=len(text) - min(end, max(0, len(old) - use.at)))

    return _details([*map(moved, ToolUse.all_in(reply.details))])


def _same_start(first: str, second: str) -> int:
    shorter = min(len(first), len(second))
    return next((at for at in range(shorter) if first[at] != second[at]), shorter)


def _details(uses: Sequence[ToolUse]) -> dict[str, Any]:
    return {"tool_calls": [use.stored for use in uses]} if uses else {}
