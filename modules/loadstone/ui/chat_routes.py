"""What the Chat tab fetches for itself: live replies, search results, a reply's details, and exports."""

import math
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Path
from pydantic import BaseModel
from starlette.responses import HTMLResponse, Response, StreamingResponse

from loadstone.chat.exporters.chats import as_json, as_markdown
from loadstone.chat.store.records import StoredMessage
from loadstone.chat.store.search import search
from loadstone.chat.variants import MOST_VARIANTS
from loadstone.engine.sampling import SWITCHED_BY, Sampling
from loadstone.errors import NotFoundError
from loadstone.files import safe_file_name, whole_text
from loadstone.models.loaders.registry import why_not
from loadstone.shared import SharedState
from loadstone.ui.attachment_routes import attachment_routes
from loadstone.ui.chat_deleted import deleted_routes
from loadstone.ui.chat_places import project_at, settings_at
from loadstone.ui.fragments import fragment
from loadstone.ui.import_routes import import_routes
from loadstone.ui.project_routes import project_routes
from loadstone.ui.transcript import event_stream, live_events
from loadstone.ui.transfers import Uploads, download_headers, file_download

_MOST_HITS = 30
_Id = Annotated[int, Path(ge=0, le=2**62)]


class _Draft(BaseModel):
    chat: str = ""
    text: str = ""
    files: list[str] = []


def chat_routes(shared: SharedState, uploads: Uploads) -> APIRouter:
    router = APIRouter(prefix="/ui")
    for part in (deleted_routes(shared), attachment_routes(shared, uploads), import_routes(shared)):
        router.include_router(part)
    router.include_router(project_routes(shared, uploads))

    def stored(message_id: int) -> StoredMessage:
        if (message := shared.chats.store.message(message_id)) is None:
            raise NotFoundError("That message has been deleted.")
        return shared.chats.as_it_stands(message)

    @router.get("/replies/{ids}")
    async def follow(ids: Annotated[str, Path(pattern=r"^[0-9]{1,18}(,[0-9]{1,18}){0,99}$")]) -> StreamingResponse:
        return event_stream(live_events(shared.chats, list(map(int, ids.split(",")))))

    @router.post("/read-ahead")
    def read_ahead(draft: _Draft) -> dict[str, int]:
        store, tokens = shared.chats.store, 0
        if shared.settings.read_ahead:
            chat, files = store.find(draft.chat), [store.draft_files.get(one, "A file") for one in draft.files]
            chat_id, project_id = (chat.id, chat.project_id) if chat else (None, project_at(draft.chat))
            settings, text = settings_at(store, draft.chat), whole_text(draft.text)
            tokens = shared.workspaces.own().read_ahead.start(chat_id, project_id, settings, text, files)
        return {"tokens": tokens}

    @router.get("/search")
    def find(q: str) -> HTMLResponse:
        hits = search(shared.chats.store.database, q, _MOST_HITS + 1)
        return HTMLResponse(fragment("chat.hits", hits=hits[:_MOST_HITS], more=len(hits) > _MOST_HITS))

    @router.get("/messages/{message_id}/details")
    def details(message_id: _Id) -> HTMLResponse:
        facts, prompt = stored(message_id).details, shared.chats.store.trace(message_id).prompt
        sampling = _in_effect(facts.get("sampling", {}))
        return HTMLResponse(fragment("sheets.details", facts=facts, sampling=sampling, prompt=prompt))

    @router.get("/messages/{message_id}/tokens")
    def tokens(message_id: _Id) -> dict[str, Any]:
        if not (trace := shared.chats.store.trace(message_id)).tokens:
            raise NotFoundError("This reply has no probabilities. Only what a local model wrote here has them.")
        listed = [
            [[piece, math.exp(logprob), piece in trace.controls] for piece, logprob in token] for token in trace.tokens
        ]
        return {"beginning": trace.beginning, "tokens": listed}

    @router.get("/variants")
    def variants() -> HTMLResponse:
        planner, current = shared.models.planner, shared.selection.current
        unavailable = planner.unavailable()
        return HTMLResponse(
            fragment(
                "composer.compare",
                models=shared.selection.choosable(),
                current=current and current.name,
                loaders=[loader.name for loader in planner.loaders if not why_not(loader, None, unavailable)],
                soft_prompts=shared.soft_prompts.names(),
                presets=[preset.name for preset in shared.presets.all().values()],
                most=MOST_VARIANTS,
            )
        )

    @router.get("/export")
    def export(chat: str = "", format: Literal["json", "md"] = "json") -> Response:
        store = shared.chats.store
        if not chat:
            everything = as_json(store, store.recent(-1)[::-1])
            return StreamingResponse(everything, headers=download_headers("loadstone-chats.json"))
        if (one := store.find(chat)) is None:
            raise NotFoundError("That chat has been deleted.")
        character = shared.characters.all().get(one.settings.character)
        speaker = character.name if character else ""
        name = f"{safe_file_name(one.title)}.{format}"
        if format == "json":
            return StreamingResponse(as_json(store, [one]), headers=download_headers(name))
        text = as_markdown(one, store.thread(chat), speaker, store.pictures.get)
        return file_download(name, text.encode(errors="replace"))

    return router


def _in_effect(sampling: dict[str, Any]) -> dict[str, Any]:
    neutral: dict[str, Any] = vars(Sampling()) | {"logit_bias": []}
    return {
        name: value
        for name, value in sampling.items()
        if name == "temperature"
        or (name != "seed" and (sampling.get(SWITCHED_BY[name]) if name in SWITCHED_BY else value != neutral.get(name)))
    }
