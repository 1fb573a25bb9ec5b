"""Text to token ids, and back."""

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, StrictInt
from starlette.responses import JSONResponse, Response

from loadstone.api.bodies import described, read_body
from loadstone.api.replies import Replies
from loadstone.models.model import Model
from loadstone.settings import Limits


class EncodeBody(BaseModel):
    model_config = ConfigDict(extra="forbid")
    model: str | None = None
    text: str


class DecodeBody(BaseModel):
    model_config = ConfigDict(extra="forbid")
    model: str | None = None
    tokens: list[StrictInt]


def token_routes(replies: Replies, limits: Limits) -> APIRouter:
    router = APIRouter(prefix="/v1/internal", tags=["Tokens"])

    @router.post("/encode", **described(EncodeBody))
    async def encode(request: Request) -> Response:
        """A text's tokens, as `/v1/completions` would read it."""
        body = await read_body(EncodeBody, request, limits)

        def answer(model: Model) -> Response:  # spelt on this thread: there may be millions
            tokens = model.encode(body.text)
            return JSONResponse({"model": model.name, "tokens": tokens, "length": len(tokens)})

        return await replies.with_model(body.model, answer)

    @router.post("/decode", **described(DecodeBody))
    async def decode(request: Request) -> dict[str, str]:
        """The text that these tokens were made from."""
        body = await read_body(DecodeBody, request, limits)
        return await replies.with_model(
            body.model, lambda model: {"model": model.name, "text": text_of(model, body.tokens)}
        )

    return router


def text_of(model: Model, tokens: list[int]) -> str:
    facts = model.tokenizer
    data = b"".join(model.pieces(tuple(tokens[tokens[:1] == [facts.automatic_bos] :])))
    return (data.removeprefix(b" ") if facts.adds_first_space else data).decode(errors="replace")
