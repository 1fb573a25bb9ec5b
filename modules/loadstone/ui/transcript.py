"""A chat's messages as HTML, and the stream that carries the live one to the browser."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Sequence

import anyio
from markupsafe import Markup

from loadstone.chat.conversations import Conversations
from loadstone.chat.records import Message
from loadstone.ui.fragments import fragment
from loadstone.ui.markdown import GrowingText, render_reply, render_typed

_LOOK_SECONDS = 0.04
_UPDATE_SECONDS = 0.1  # each frame that the browser draws takes a core from the model for some milliseconds
_RENDERING_SHARE = 0.05  # of one core; past that, updates come less often


def message_html(message: Message, *, last: bool) -> str:
    render = render_typed if message.role == "user" else render_reply
    return fragment("chat.message", message=message, body=Markup(render(message.content)), last=last)


def history_html(messages: Sequence[Message], *, writing: bool) -> str:
    return "".join(message_html(message, last=message is messages[-1] and not writing) for message in messages)


async def live_events(chats: Conversations, message_id: int) -> AsyncIterator[str]:
    """Server-sent events. They look at the reply by the clock, so the browser never paces the engine."""
    message = await anyio.to_thread.run_sync(chats.store.message, message_id)
    reply = chats.reply_in(message.chat_id) if message else None
    growing, shown, due = GrowingText(), None, 0.0
    while reply and reply.id == message_id and not reply.ended.is_set():
        if (state := (reply.text, reply.stage)) != shown and (started := time.monotonic()) >= due:
            shown, (settled, rest) = state, growing.update(state[0])
            due = started + max(_UPDATE_SECONDS if state[0] else 0, (time.monotonic() - started) / _RENDERING_SHARE)
            yield _event({"settled": settled, "rest": rest, "stage": state[1]})
        await asyncio.sleep(_LOOK_SECONDS)

    def whole() -> str:
        return message_html(chats.as_it_stands(message), last=True) if message else ""

    yield _event({"whole": await anyio.to_thread.run_sync(whole)})


def _event(data: dict[str, str]) -> str:
    return f"data: {json.dumps(data)}\n\n"
