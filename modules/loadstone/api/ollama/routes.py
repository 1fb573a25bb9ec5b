"""Ollama's routes."""

from functools import partial

import anyio
from fastapi import APIRouter
from fastapi import Request as HttpRequest
from starlette.responses import JSONResponse, Response

from loadstone.api.bodies import described, read_body
from loadstone.api.ollama.bodies import OllamaBody, OllamaChatBody, OllamaGenerateBody
from loadstone.api.ollama.library import library_routes
from loadstone.api.ollama.listing import listing_routes
from loadstone.api.ollama.wire import OllamaWire
from loadstone.api.replies import Replies
from loadstone.generation.parser import ParsedDelta
from loadstone.models.model import Model
from loadstone.shared import SharedState


def ollama_routes(shared: SharedState, replies: Replies) -> APIRouter:
    router, limits, models = APIRouter(prefix="/api", tags=["Ollama"]), shared.settings.limits, shared.models

    def loaded(body: OllamaBody, model: Model) -> str:
        if body.keep_alive is not None:
            shared.selection.keep_alive(model, body.keep_alive)
        return model.name

    async def respond(body: OllamaBody, *, is_chat: bool, asks: bool) -> Response:
        body.model = await anyio.to_thread.run_sync(shared.selection.resolve, body.model)
        wire = OllamaWire(is_chat=is_chat)
        if asks:
            return await replies.respond(body, wire)
        # A request with nothing to answer is how Ollama's clients load and unload.
        if unloads := body.keep_alive == 0:
            wire.model = body.model or ""
            if not body.model or any(model.name == body.model for model in models.residents):
                await anyio.to_thread.run_sync(shared.selection.unload, body.model)
        else:
            wire.model = await replies.with_model(body.model, partial(loaded, body), body.wanted_context())
        return JSONResponse(wire.shaped(ParsedDelta()) | {"done": True, "done_reason": "unload" if unloads else "load"})

    @router.post("/chat", **described(OllamaChatBody))
    async def chat(http: HttpRequest) -> Response:
        """A reply to a conversation. If the last message is the assistant's, it is carried on."""
        body = await read_body(OllamaChatBody, http, limits)
        return await respond(body, is_chat=True, asks=bool(body.messages))

    @router.post("/generate", **described(OllamaGenerateBody))
    async def generate(http: HttpRequest) -> Response:
        """A reply to one message or, with `raw`, a text carried on."""
        body = await read_body(OllamaGenerateBody, http, limits)
        return await respond(body, is_chat=False, asks=bool(body.prompt or body.images or body.suffix))

    router.include_router(listing_routes(shared))
    router.include_router(library_routes(shared))
    return router
