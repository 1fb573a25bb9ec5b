"""`/v1/completions` and `/v1/chat/completions`."""

from fastapi import APIRouter
from fastapi import Request as HttpRequest
from starlette.responses import Response

from loadstone.api.bodies import described, read_body
from loadstone.api.openai.bodies import ChatBody, CompletionBody
from loadstone.api.openai.wire import ChatWire, CompletionWire
from loadstone.api.replies import Replies
from loadstone.settings import Limits


def openai_routes(replies: Replies, limits: Limits) -> APIRouter:
    router = APIRouter(tags=["OpenAI"])

    @router.post("/v1/chat/completions", **described(ChatBody))
    async def chat(http: HttpRequest) -> Response:
        """A reply to a conversation, with tools, a JSON schema or a soft prompt."""
        body = await read_body(ChatBody, http, limits)
        return await replies.respond(body, ChatWire(body, bool(body.logprobs)), body.n or 1)

    @router.post("/v1/chat/completions/input_tokens", **described(ChatBody))
    async def count_tokens(http: HttpRequest) -> dict[str, int]:
        """The length of the prompt that these messages and tools make."""
        return {"input_tokens": await replies.count_tokens(await read_body(ChatBody, http, limits))}

    @router.post("/v1/completions", **described(CompletionBody))
    async def complete(http: HttpRequest) -> Response:
        """Carries on one text or several, given as text or as token ids."""
        body = await read_body(CompletionBody, http, limits)
        return await replies.respond(body, CompletionWire(body, body.logprobs is not None), body.n or 1)

    return router
