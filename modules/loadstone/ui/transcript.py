"""A chat's messages as HTML, and the stream that carries the live ones to the browser."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace

import anyio
from markupsafe import Markup
from starlette.responses import StreamingResponse

from loadstone.chat.conversations import Conversations
from loadstone.chat.store.records import StoredMessage
from loadstone.generation.parser import Parts, split_reasoning
from loadstone.generation.tool_use import ToolUse
from loadstone.ui.fragments import fragment
from loadstone.ui.markdown import GrowingText, render_reply, render_typed
from loadstone.ui.tool_steps import last_round, steps_html

UPDATE_SECONDS = 0.1  # each frame that the browser draws takes a core from the model for some milliseconds
_LOOK_SECONDS = 0.04
_RENDERING_SHARE = 0.05  # of one core; past that, updates come less often


def message_html(message: StoredMessage, *, last: bool = False, comparing: bool = False) -> str:
    text, is_typed = message.content, message.role == "user"
    uses = ToolUse.all_in(message.details)
    if "for_model" in message.details:  # an extension has changed the text, in which the calls had their places
        uses = tuple(replace(use, at=0) for use in uses)
    end = Parts(None, text) if is_typed else last_round(text, uses)
    return fragment(
        "message.whole",
        message=message,
        parts=end if is_typed else split_reasoning(text),
        steps=Markup(steps_html(text, uses, is_live=False)),
        thought=Markup(render_reply(end.reasoning)) if end.reasoning else None,
        is_thinking=end.is_open,
        body=Markup(render_typed(text) if is_typed else render_reply(end.answer)),
        last=last,
        comparing=comparing,
    )


class _Watched:
    def __init__(self, message: StoredMessage) -> None:
        self.message = message
        self.shown: tuple[Sequence[ToolUse], str, str] = ((), "", "")
        self._calls: list[object] = []
        self._thought, self._answer = GrowingText(), GrowingText()

    def update(self, uses: Sequence[ToolUse], text: str, stage: str) -> dict[str, object]:
        """With `steps`, a new round begins, and the page empties what it has of the last."""
        self.shown, parts, update = (uses, text, stage), last_round(text, uses), dict[str, object]()
        if (calls := [(use.status, use.seen) for use in uses]) != self._calls:
            self._calls, self._thought, self._answer = [*calls], GrowingText(), GrowingText()
            update["steps"] = steps_html(text, uses, is_live=True)
        if parts.reasoning is not None:
            update["thought"] = self._thought.update(parts.reasoning)
        return update | {"answer": self._answer.update(parts.answer), "thinking": parts.is_open, "stage": stage}


async def live_events(chats: Conversations, message_ids: Sequence[int]) -> AsyncIterator[str]:
    """Server-sent events. They look at the replies by the clock, so the browser never paces the engine."""
    messages = await anyio.to_thread.run_sync(lambda: list(filter(None, map(chats.store.message, message_ids))))
    comparing, watched, due = len(messages) > 1, list(map(_Watched, messages)), 0.0
    yield event_line({"frames": fragment("message.frames", messages=messages, comparing=comparing)})

    def whole(message: StoredMessage) -> str:
        return message_html(chats.as_it_stands(message), last=not comparing, comparing=comparing)

    while watched:
        started = time.monotonic()
        is_due = started >= due
        for one in list(watched):
            message = one.message
            if (reply := chats.reply_in(message.chat_id, message.id)) is None or reply.ended.is_set():
                watched.remove(one)
                html = await anyio.to_thread.run_sync(whole, message)
                yield event_line({"id": message.id, "whole": html, "ended": not watched})
            elif is_due and (state := (reply.tool_uses, reply.text, reply.stage)) != one.shown:
                update = one.update(*state)
                due = started + max(UPDATE_SECONDS if state[1] else 0, (time.monotonic() - started) / _RENDERING_SHARE)
                yield event_line({"id": message.id, **update})
        await asyncio.sleep(_LOOK_SECONDS if watched else 0)
    if not messages:
        yield event_line({"ended": True})


def event_line(data: Mapping[str, object]) -> str:
    return f"data: {json.dumps(data)}\n\n"


def event_stream(events: AsyncIterator[str]) -> StreamingResponse:
    return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
