"""The Notebook tab's side of the server. The tab is plain HTML, so that a long text is not sent with every event."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.responses import StreamingResponse

from loadstone.chat.store.records import ChatSettings
from loadstone.chat.variants import Variant
from loadstone.errors import LoadstoneError
from loadstone.generation.prompts import can_count, count_tokens
from loadstone.shared import SharedState
from loadstone.ui.fragments import fragment
from loadstone.ui.transcript import UPDATE_SECONDS, event_line, event_stream


class _Order(BaseModel):
    id: Annotated[str, Field(pattern="^[0-9a-f]{0,32}$")] = ""  # empty: the one that was last written in
    title: str = ""


class _Edit(_Order):
    text: str | None = None  # as the tab has it, if that has changed
    base: str | None = None  # as the tab had it before that
    writer: str = ""
    max_tokens: str = ""
    preset: str = ""
    soft_prompt: str = ""


def notebook_routes(shared: SharedState) -> APIRouter:
    router = APIRouter(prefix="/ui/notebook")

    def state(key: str, known_text: str | None = None) -> dict[str, Any]:
        writing = shared.free_text
        revision = writing.revision  # first: if the text changes meanwhile, the tab must find itself out of date
        is_writing, page, model = writing.is_writing_in(key), writing.notebooks.page(key), shared.selection.current
        count = fragment("notebook.count", tokens=count_tokens(model, page.text), exact=can_count(model), model=model)
        text = writing.given if is_writing else page.text
        shown = {"count": count, "undo": page.can_undo, "redo": page.can_redo, "writing": is_writing}
        shown |= {"id": key, "titles": [*writing.notebooks.titles().items()], "revision": revision}
        return shown | ({} if text == known_text else {"text": text})

    @router.get("")
    def read(id: str = "") -> dict[str, Any]:
        presets = [preset.name for preset in shared.presets.all().values()]
        choices = fragment("notebook.choices", presets=presets, soft_prompts=shared.soft_prompts.names())
        return state(shared.free_text.notebooks.find(id)) | {"choices": choices}

    @router.post("/list/{action}")
    def manage(action: Literal["open", "new", "rename", "delete", "restore"], order: _Order) -> dict[str, Any]:
        writing, notebooks, key, notice = shared.free_text, shared.free_text.notebooks, order.id, ""
        if action == "new":
            key = notebooks.create()
        elif action == "rename":
            notebooks.rename(key, order.title)
        elif action == "restore":
            notebooks.restore(key)
        elif action == "delete":
            title = notebooks.titles().get(key)
            if writing.change(key, lambda: notebooks.delete(key)):
                notice = fragment("notebook.deleted", key=key, title=title)
        return state(notebooks.find(key)) | {"notice": notice}

    @router.post("/stop")
    def stop() -> dict[str, Any]:
        shared.free_text.stop()
        return {}

    @router.post("/{action}")
    def change(action: Literal["save", "undo", "redo", "continue"], edit: _Edit) -> dict[str, Any]:
        writing, notebooks = shared.free_text, shared.free_text.notebooks
        key = edit.id or notebooks.find()
        if (text := edit.text) is not None:
            writing.change(key, lambda: notebooks.save(text, edit.writer, edit.base, key))
        if action == "continue":
            if not (edit.max_tokens.isdecimal() and len(edit.max_tokens) < 10 and int(edit.max_tokens)):
                raise LoadstoneError("The number of new tokens must be a whole number from 1 up.")
            changes = Variant(soft_prompt=edit.soft_prompt, preset=edit.preset).changes(shared.presets)
            writing.start(ChatSettings(max_tokens=int(edit.max_tokens), **changes), key)
            return {"id": key, "text": writing.given, "writing": True}
        if action != "save":
            writing.change(key, partial(notebooks.undo if action == "undo" else notebooks.redo, key))
        return state(key, edit.text)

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
