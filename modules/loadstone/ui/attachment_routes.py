"""The files and pictures of drafts and messages. Each comes from the store of the person who asks."""

from typing import Annotated, Any

from fastapi import APIRouter, Path
from starlette.responses import HTMLResponse, Response

from loadstone.chat.attachments import attach, recount, warning
from loadstone.chat.conversations import loaded_model
from loadstone.chat.store.records import Attachment
from loadstone.chat.thumbnails import stored_thumbnail
from loadstone.errors import NotFoundError
from loadstone.generation.prompts import can_count
from loadstone.models.model import Model
from loadstone.pictures import media_type
from loadstone.shared import SharedState
from loadstone.ui.chat_places import settings_at
from loadstone.ui.fragments import fragment
from loadstone.ui.transfers import Uploads

_Id = Annotated[int, Path(ge=0, le=2**62)]
_AS_A_PICTURE = {
    "Cache-Control": "private, max-age=31536000, immutable",
    "Vary": "Cookie, Authorization",  # the next person to sign in does not get it from the browser's cache
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; sandbox",
    "Cross-Origin-Resource-Policy": "same-origin",
}


def attachment_routes(shared: SharedState, uploads: Uploads) -> APIRouter:
    router = APIRouter()

    def model_of(chat: str) -> Model | None:
        return loaded_model(shared.selection, settings_at(shared.chats.store, chat))

    @router.post("/attachments/{upload}")
    def add(upload: str, chat: str = "") -> dict[str, Any]:
        """It waits in the chat database, and the page holds only its id."""
        ((name, data), *_), model = uploads.get(upload, last_use=True).items(), model_of(chat)
        file_id, file, remark = attach(shared.chats.store, name, data, shared.settings.limits, model)
        return {"id": file_id, "remark": remark} | _described(file, model)

    @router.post("/draft-files/{file_id}/recount")
    def count_again(file_id: str, chat: str = "") -> dict[str, Any]:
        model = model_of(chat)
        return _described(recount(shared.chats.store, file_id, model), model)

    @router.post("/draft-files/{file_id}/remove")
    def remove(file_id: str) -> None:
        shared.chats.store.draft_files.remove([file_id])

    @router.get("/draft-files/{file_id}")
    def draft_file(file_id: str) -> HTMLResponse:
        return _sheet(shared.chats.store.draft_files.get(file_id, "That file"))

    @router.get("/messages/{message_id}/files/{number}")
    def message_file(message_id: _Id, number: _Id) -> HTMLResponse:
        message = shared.chats.store.message(message_id)
        if not (files := message and message.details.get("attachments", [])[number:]):
            raise NotFoundError("That message has been deleted, or has no such file.")
        return _sheet(Attachment(**files[0]))

    @router.get("/pictures/{digest}")
    def picture(digest: str, small: bool = False) -> Response:
        if small:
            return Response(stored_thumbnail(shared.chats.store, digest), 200, _AS_A_PICTURE, "image/webp")
        image = shared.chats.store.pictures.get(digest)
        return Response(image.data, 200, _AS_A_PICTURE, media_type(image))

    @router.get("/pictures/{digest}/sheet")
    def picture_sheet(digest: str, name: str = "Picture") -> HTMLResponse:
        return _sheet(Attachment(name, "", pictures=[digest]))

    return router


def _described(file: Attachment, model: Model | None) -> dict[str, Any]:
    cost = fragment("attachments.cost", file=file, exact=can_count(model), model=model)
    return {"cost": " ".join(cost.split()), "picture": next(iter(file.pictures), ""), "warning": warning(file, model)}


def _sheet(file: Attachment) -> HTMLResponse:
    return HTMLResponse(fragment("attachments.sheet", file=file))
