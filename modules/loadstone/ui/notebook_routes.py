"""The Notebook tab's side of the server. The tab is plain HTML, so that a long text is not sent with every event."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel
from starlette.responses import StreamingResponse

from loadstone.chat.store.records import ChatSettings
from loadstone.chat.variants import Variant
from loadstone.errors import LoadstoneError
from loadstone.generation.prompts import can_count, count_tokens
from loadstone.shared import SharedState
from loadstone.ui.fragments import fragment
from loadstone.ui.transcript import UPDATE_SECONDS, event_line, event_stream


class _Edit(BaseModel):
    text: str | None = None  # as the tab has it, if that has changed
    base: str | None = None  # as the tab had it before that
    writer: str = ""
    max_tokens: str = ""
    preset: str = ""
    soft_prompt: str = ""


def notebook_routes(shared: SharedState) -> APIRouter:
    router = APIRouter(prefix="/ui/notebook")

    def state(known_text: str | None = None) -> dict[str, Any]:
        writing = shared.free_text
        revision = writing.revision  # first: if the text changes meanwhile, the tab must find itself out of date
        is_writing, page, model = writing.is_writing, writing.notebook.page(), shared.selection.current
        count = fragment("notebook.count", tokens=count_tokens(model, page.text), exact=can_count(model), model=model)
        text = writing.given if is_writing else page.text
        shown = {"count": count, "undo": page.can_undo, "redo": page.can_redo, "writing": is_writing}
        return shown | {"revision": revision} | ({} if text == known_text else {"text": text})

    @router.get("")
    def read() -> dict[str, Any]:
        presets = [preset.name for preset in shared.presets.all().values()]
        choices = fragment("notebook.choices", presets=presets, soft_prompts=shared.soft_prompts.names())
        return state() | {"choices": choices}

    @router.post("/stop")
    def stop() -> dict[str, Any]:
        shared.free_text.stop()
        return {}

    @router.post("/{action}")
    def change(action: Literal["save", "undo", "redo", "continue"], edit: _Edit) -> dict[str, Any]:
        writing, notebook = shared.free_text, shared.free_text.notebook
        if (text := edit.text) is not None:
            writing.change(lambda: notebook.save(text, edit.writer, edit.base))
        if action == "continue":
            if not (edit.max_tokens.isdecimal() and len(edit.max_tokens) < 10 and int(edit.max_tokens)):
                raise LoadstoneError("The number of new tokens must be a whole number from 1 up.")
            changes = Variant(soft_prompt=edit.soft_prompt, preset=edit.preset).changes(shared.presets)
            writing.start(ChatSettings(max_tokens=int(edit.max_tokens), **changes))
            return {"text": writing.given, "writing": True}
        if action != "save":
            writing.change(notebook.undo if action == "undo" else notebook.redo)
        return state(edit.text)

    @router.get("/live")
    async def live() -> StreamingResponse:
        writing = shared.free_text

        async def events() -> AsyncIterator[str]:
            sent, task = 0, writing.task
            while task and task.running:
                if len(added := writing.added) > sent:
                    yield event_line({"added": added[sent:]})
                    sent = len(added)
                await asyncio.sleep(UPDATE_SECONDS)
            problem = task.detail if task and task.state == "failed" else ""
            yield event_line({"notice": fragment("common.outcome", notes=writing.notes, problems=[problem])})

        return event_stream(events())

    return router
