"""Recently deleted: the list, and erasing from it. Restoring is among the chat's actions, as it opens what is back."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel
from starlette.responses import HTMLResponse

from loadstone.chat.store.trash import Kind, erase_now, recently_deleted
from loadstone.shared import SharedState
from loadstone.ui.chat_view import deleted_records
from loadstone.ui.fragments import fragment


class Erasure(BaseModel):
    """Of those on show, so that what another tab has deleted since stays."""

    entries: list[tuple[Kind | Literal["Character", "Preset"], str]]


def deleted_routes(shared: SharedState) -> APIRouter:
    router = APIRouter()

    @router.get("/deleted")
    def listed() -> HTMLResponse:
        entries = recently_deleted(shared.chats.store.database)
        return HTMLResponse(fragment("sheets.deleted", entries=entries, records=deleted_records(shared)))

    @router.post("/deleted/erase")
    def erase(body: Erasure) -> HTMLResponse:
        stored: list[tuple[Kind, str]] = []
        for kind, key in body.entries:
            if kind in ("Character", "Preset"):
                (shared.characters if kind == "Character" else shared.presets).erase(key)
            else:
                stored.append((kind, key))
        erase_now(shared.chats.store.database, stored)
        return listed()

    return router
