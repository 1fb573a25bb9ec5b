"""`/v1/completions` and `/v1/chat/completions`."""

from dataclasses import replace

from fastapi import APIRouter
from fastapi import Request as HttpRequest
from starlette.responses import Response

from loadstone.api.bodies import described, read_body
from loadstone.api.openai.bodies import ChatBody, CompletionBody, SampledBody
from loadstone.api.openai.wire import ChatWire, CompletionWire
from loadstone.api.replies import Order, Replies
from loadstone.engine.request import Request
from loadstone.errors import LoadstoneError
from loadstone.generation.pipeline import ChatOrder
from loadstone.generation.structured import Structure
from loadstone.settings import Limits


def openai_routes(replies: Replies, limits: Limits) -> APIRouter:
    router = APIRouter(tags=["OpenAI"])

    @router.post("/v1/chat/completions", **described(ChatBody))
    async def chat(http: HttpRequest) -> Response:
        """A reply to a conversation, with tools, a JSON schema or a soft prompt."""
        body = await read_body(ChatBody, http, limits)
        if body.top_logprobs and not body.logprobs:
            raise LoadstoneError("`top_logprobs` needs `logprobs` to be true.")
        most = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        base = replace(_base(body), max_tokens=most, logprobs=(body.top_logprobs or 0) if body.logprobs else None)
        turns = ChatOrder([message.turn() for message in body.messages], thinking=body.thinking())
        order = Order(body, base, body.sampling(), body.structure(), turns, body.n or 1)
        return await replies.respond(order, ChatWire(body, bool(body.logprobs)))

    @router.post("/v1/completions", **described(CompletionBody))
    async def complete(http: HttpRequest) -> Response:
        """Carries on one text or several, given as text or as token ids."""
        body = await read_body(CompletionBody, http, limits)
        base = replace(_base(body), max_tokens=body.max_tokens, logprobs=body.logprobs, echo=bool(body.echo))
        structure = Structure(None, body.answer_schema(), body.grammar or None)
        order = Order(body, base, body.sampling(), structure, body.prompts(), body.n or 1)
        return await replies.respond(order, CompletionWire(body, body.logprobs is not None))

    return router


def _base(body: SampledBody) -> Request:
    return Request((), stop=body.stop_strings(), speculation=body.speculation is not False)
