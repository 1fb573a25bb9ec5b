"""llama-server's routes."""

from dataclasses import asdict

from fastapi import APIRouter
from fastapi import Request as HttpRequest
from starlette.responses import JSONResponse, Response

from loadstone import __version__
from loadstone.api.bodies import described, read_body
from loadstone.api.llama_server.bodies import DetokenizeBody, InfillBody, NativeBody, NativeCompletionBody, TokenizeBody
from loadstone.api.llama_server.wire import NativeWire
from loadstone.api.openai.bodies import ChatBody
from loadstone.api.replies import Replies
from loadstone.api.tokens import text_of
from loadstone.api.wire import Json
from loadstone.errors import NoModelError
from loadstone.shared import SharedState


def llama_server_routes(shared: SharedState, replies: Replies) -> APIRouter:
    router, limits = APIRouter(tags=["llama-server"]), shared.settings.limits

    async def respond(body: NativeBody) -> Response:
        if body.has_texts_to_tokenize:
            await replies.with_model(body.model, body.tokenize)
        return await replies.respond(body, NativeWire(body), body.n or 1)

    @router.post("/completion", **described(NativeCompletionBody))
    async def complete(http: HttpRequest) -> Response:
        """Carries on one text or several, given as text or as token ids."""
        return await respond(await read_body(NativeCompletionBody, http, limits))

    @router.post("/infill", **described(InfillBody))
    async def infill(http: HttpRequest) -> Response:
        """What goes between two texts, from a model that has marks for filling in."""
        return await respond(await read_body(InfillBody, http, limits))

    @router.post("/apply-template", **described(ChatBody))
    async def apply_template(http: HttpRequest) -> Json:
        """The text that the model would read for this chat."""
        return {"prompt": (await replies.prompt(await read_body(ChatBody, http, limits))).text}

    @router.post("/tokenize", **described(TokenizeBody))
    async def tokenize(http: HttpRequest) -> Response:
        body = await read_body(TokenizeBody, http, limits)
        return await replies.with_model(body.model, lambda model: JSONResponse({"tokens": body.tokens(model)}))

    @router.post("/detokenize", **described(DetokenizeBody))
    async def detokenize(http: HttpRequest) -> Json:
        body = await read_body(DetokenizeBody, http, limits)
        return {"content": await replies.with_model(body.model, lambda model: text_of(model, body.tokens))}

    @router.get("/props")
    def properties(model: str | None = None) -> Json:
        """Of the current model, or of a loaded one. Front ends set their context and their template by it."""
        if (loaded := shared.selection.resident(model) if model else shared.selection.current) is None:
            raise NoModelError
        defaults = {"n_ctx": loaded.runtime.context_length, "params": asdict(loaded.sampling())}
        return {
            "model_path": loaded.name, "model_alias": loaded.name, "default_generation_settings": defaults,
            "total_slots": loaded.runtime.sequences, "modalities": {"vision": loaded.capabilities.pictures},
            "chat_template": loaded.tokenizer.chat_template or "", "build_info": f"Loadstone {__version__}",
            **{name: loaded.tokenizer.named_tokens.get(name, "") for name in ("bos_token", "eos_token")},
        }  # fmt: skip

    return router
