"""Importing chats. Each person has one import at a time, which goes on without the page once its files are here."""

import threading
from typing import Annotated, Any

import anyio
from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from loadstone.chat.importers.chats import ChatImport
from loadstone.chat.importers.uploading import UploadedImport
from loadstone.errors import BusyError, NotFoundError
from loadstone.people import Person, acting
from loadstone.shared import SharedState
from loadstone.ui.fragments import fragment
from loadstone.units import MIB

_PIECE_BYTES = 4 * MIB


class _Chosen(BaseModel):
    files: Annotated[list[tuple[str, Annotated[int, Field(ge=0)]]], Field(min_length=1)]  # names and sizes


def import_routes(shared: SharedState) -> APIRouter:
    router, limits = APIRouter(prefix="/import"), shared.settings.limits
    latest: dict[Person, UploadedImport] = {}
    starting = threading.Lock()

    def own(import_id: str) -> UploadedImport:
        if (found := latest.get(acting())) is None or found.id != import_id:
            raise NotFoundError("That import has ended. Choose the files again.")
        return found

    @router.post("")
    def begin(chosen: _Chosen) -> dict[str, Any]:
        store, characters = shared.chats.store, shared.characters
        with starting:
            if (last := latest.get(acting())) and last.running:
                if not last.is_uploading:
                    raise BusyError("Your last import is not finished. Wait for it, or cancel it.")
                last.stop()  # most likely, its page has been reloaded
            latest[acting()] = new = UploadedImport(chosen.files, shared.settings.data_dir, limits)
            new.begin(lambda task: ChatImport(store, limits, task, characters.find))
        return {"id": new.id, "piece": min(_PIECE_BYTES, limits.request_bytes)}

    @router.post("/{import_id}/piece")
    async def add(import_id: str, at: int, request: Request) -> None:
        await anyio.to_thread.run_sync(own(import_id).add, at, await request.body())

    @router.post("/{import_id}/cancel")
    def cancel(import_id: str) -> None:
        own(import_id).cancel()

    @router.post("/{import_id}/dismiss")
    def dismiss(import_id: str) -> None:
        with starting:
            if not own(import_id).running:
                del latest[acting()]

    @router.get("")
    def state() -> dict[str, Any]:
        if (task := latest.get(acting())) is None:
            return {"html": ""}
        if task.running:
            return {"id": task.id, "running": True, "html": fragment("imports.progress", task=task)}
        changed = [*task.outcome.keys, *task.outcome.grown] if task.outcome else []
        only = changed[0] if len(changed) == 1 else ""
        return {"id": task.id, "html": fragment("imports.outcome", task=task, result=task.outcome), "chat": only}

    return router
