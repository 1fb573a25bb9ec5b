"""Embeddings, in OpenAI's form and in Ollama's, and reranking, in the form that Cohere, Jina and llama-server share."""

import asyncio
import base64
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Literal
from urllib.parse import quote

import anyio
import numpy as np
from fastapi import APIRouter, Request
from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic_core import to_json
from starlette.responses import Response

from loadstone.api.bodies import described, read_body
from loadstone.api.ollama.keep_alive import KeepAlive
from loadstone.api.openai_tokens import SEND_TEXTS, texts_of
from loadstone.engine.encoding.encoder import Encoded, Input
from loadstone.engine.encoding.inputs import ForeignTokensError
from loadstone.engine.runtime import FloatArray
from loadstone.errors import BusyError, LoadstoneError
from loadstone.formats.sentence_transformers import EncoderTask
from loadstone.models.encoder import EncoderModel, ranking
from loadstone.models.selection import ModelSelection, is_openai_embedder
from loadstone.people import acting
from loadstone.settings import Limits, limit_hint
from loadstone.tasks import Task
from loadstone.units import format_number

log = logging.getLogger(__name__)

_DIGITS = 9  # all that a float32 has of a unit vector's larger parts


def _as_inputs(value: object) -> list[Input]:
    def is_ids(one: object) -> bool:
        return isinstance(one, list) and bool(one) and all(type(token) is int for token in one)

    items = [value] if isinstance(value, str) or is_ids(value) else value
    if not (isinstance(items, list) and items and all(is_ids(one) or (one and isinstance(one, str)) for one in items)):
        raise LoadstoneError("`input` must be a text, a list of token ids, or a list of those, and none may be empty.")
    return [one if isinstance(one, str) else tuple(one) for one in items]


def _as_texts(value: object) -> object:
    return [value] if value and isinstance(value, str) else [] if value in ("", None) else value


def _as_document(value: object) -> object:
    return value.get("text") if isinstance(value, dict) else value


class _Body(BaseModel):
    model_config = ConfigDict(extra="allow")
    model: str | None = None

    def unknown_fields(self) -> list[str]:
        return sorted(name for name, value in (self.model_extra or {}).items() if value is not None and name != "user")


class EmbeddingsBody(_Body):
    input: Annotated[Any, BeforeValidator(_as_inputs, json_schema_input_type=str | list[str | int | list[int]])]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    input_type: str | None = Field(None, description="query, document, or the name of one of the model's prompts.")
    normalize: bool = Field(True, description="Without it, the vectors are as the model's own steps leave them.")
    truncate: bool | None = Field(None, description="Leave out the end of a text that is too long.")


class _OllamaBody(_Body):
    keep_alive: KeepAlive = None
    options: dict[str, Any] | None = None

    def unknown_fields(self) -> list[str]:
        options = [f"options.{name}" for name, value in (self.options or {}).items() if value is not None]
        return [*super().unknown_fields(), *options]


class OllamaEmbedBody(_OllamaBody):
    input: Annotated[list[str], BeforeValidator(_as_texts, json_schema_input_type=str | list[str] | None)] = []
    truncate: bool | None = Field(None, description="On unless it is false, as in Ollama.")
    dimensions: int | None = None


class OllamaEmbeddingsBody(_OllamaBody):
    prompt: str | None = None


class RerankBody(_Body):
    query: Annotated[str, Field(min_length=1)]
    documents: (
        list[Annotated[str, BeforeValidator(_as_document, json_schema_input_type=str | dict[str, str])]] | None
    ) = None
    texts: list[str] | None = Field(None, description="In the place of `documents`, for an answer in TEI's form.")
    top_n: Annotated[int, Field(ge=0)] | None = None
    return_documents: Annotated[
        bool | None, Field(validation_alias=AliasChoices("return_documents", "return_text"))
    ] = None
    raw_scores: bool = Field(False, description="The model's logits, in the place of scores from 0 to 1.")
    truncate: bool | None = Field(None, description="Leave out the end of a text that is too long.")


@dataclass
class _Call:
    """One request, with its model."""

    model: EncoderModel
    task: Task
    load_seconds: float
    truncated: int = 0
    started: float = field(default_factory=time.perf_counter)

    def noted(self, encoded: Encoded) -> Encoded:
        self.truncated += encoded.truncated
        return encoded


class _Encoders:
    def __init__(self, selection: ModelSelection, limits: Limits) -> None:
        self._selection, self._most = selection, limits.waiting_requests
        self._waiting = Counter[str]()  # by person; touched only on the event loop

    async def respond(self, http: Request, body: _Body, kind: EncoderTask, work: Callable[[_Call], object]) -> Response:
        """The work ends if the client leaves."""
        person, task = acting().name, Task("The request")
        if self._waiting[person] >= self._most:
            hint = limit_hint("waiting_requests")
            raise BusyError(f"More than {self._most} of your requests would be waiting. Try again later. {hint}")

        async def watch() -> None:
            while (await http.receive())["type"] != "http.disconnect":
                pass
            task.cancel()

        self._waiting[person] += 1
        watching = asyncio.create_task(watch())
        try:
            # A thread of its own, so that requests waiting for a model cannot starve the UI.
            return await anyio.to_thread.run_sync(
                self._answer, body, kind, task, work, limiter=anyio.CapacityLimiter(1)
            )
        finally:
            watching.cancel()
            self._waiting[person] -= 1

    def _answer(self, body: _Body, kind: EncoderTask, task: Task, work: Callable[[_Call], object]) -> Response:
        started, ignored, headers = time.perf_counter(), body.unknown_fields(), {}
        with self._selection.lease_encoder(body.model, kind, task.cancelled) as model:
            assert isinstance(model, EncoderModel)
            seconds = body.keep_alive if isinstance(body, _OllamaBody) else None
            if seconds is not None and not self._selection.keep_alive(model, seconds):
                ignored.append("keep_alive")
            answer = work(call := _Call(model, task, time.perf_counter() - started))
        if ignored:
            headers["X-Loadstone-Ignored"] = ",".join(quote(name[:64]) for name in ignored[:64])
        if call.truncated:
            warning = f"Truncated to {model.runtime.context_length:,} tokens: {format_number(call.truncated, 'input')}."
            log.warning("%s %s", model.name, warning)
            headers["X-Loadstone-Warning"] = warning
        return Response(to_json(answer), media_type="application/json", headers=headers)


def embedding_routes(selection: ModelSelection, limits: Limits) -> APIRouter:
    router, encoders = APIRouter(tags=["Embeddings"]), _Encoders(selection, limits)

    @router.post("/v1/embeddings", **described(EmbeddingsBody))
    async def embeddings(http: Request) -> Response:
        """A vector for each text."""
        body = await read_body(EmbeddingsBody, http, limits)
        return await encoders.respond(http, body, "embed", partial(_openai_answer, body))

    @router.post("/api/embed", **described(OllamaEmbedBody))
    async def embed(http: Request) -> Response:
        """A vector for each text, in Ollama's form. With no text, it only loads the model."""
        body = await read_body(OllamaEmbedBody, http, limits)
        return await encoders.respond(http, body, "embed", partial(_ollama_answer, body))

    @router.post("/api/embeddings", **described(OllamaEmbeddingsBody))
    async def embed_one(http: Request) -> Response:
        """Ollama's older route: one vector, as the model's own steps leave it."""
        body = await read_body(OllamaEmbeddingsBody, http, limits)

        def answer(call: _Call) -> object:
            vectors = call.model.embed([body.prompt] if body.prompt else [], normalize=False, task=call.task).values
            return {"embedding": _numbers(vectors.ravel())}

        return await encoders.respond(http, body, "embed", answer)

    @router.post("/v1/rerank", **described(RerankBody))
    @router.post("/v2/rerank", include_in_schema=False)
    async def rerank(http: Request) -> Response:
        """The documents in the order of their relevance to a query."""
        body = await read_body(RerankBody, http, limits)
        if bool(body.documents) == bool(body.texts):
            raise LoadstoneError("`documents` must be a list of one text or more.")
        return await encoders.respond(http, body, "rerank", partial(_rerank_answer, body))

    return router


def _openai_answer(body: EmbeddingsBody, call: _Call) -> object:
    inputs: Sequence[Input] = texts_of(body.input) if is_openai_embedder(body.model) else body.input
    try:
        encoded = call.model.embed(
            inputs,
            input_type=body.input_type,
            dimensions=body.dimensions,
            normalize=body.normalize,
            truncate=bool(body.truncate),
            task=call.task,
        )
    except ForeignTokensError as error:
        raise LoadstoneError(f"{error} {SEND_TEXTS}") from None
    vectors: list[Any]
    if body.encoding_format == "base64":
        vectors = [base64.b64encode(row.tobytes()).decode() for row in call.noted(encoded).values.astype("<f4")]
    else:
        vectors = _numbers(call.noted(encoded).values)
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    return {"object": "list", "data": data, "model": call.model.name, "usage": _usage(encoded)}


def _ollama_answer(body: OllamaEmbedBody, call: _Call) -> object:
    truncate, dimensions = body.truncate is not False, body.dimensions or None
    encoded = call.noted(call.model.embed(body.input, dimensions=dimensions, truncate=truncate, task=call.task))
    return {
        "model": call.model.name,
        "embeddings": _numbers(encoded.values),
        "total_duration": round((call.load_seconds + time.perf_counter() - call.started) * 1e9),
        "load_duration": round(call.load_seconds * 1e9),
        "prompt_eval_count": sum(encoded.lengths),
    }


def _rerank_answer(body: RerankBody, call: _Call) -> object:
    texts = body.documents or body.texts or []
    encoded = call.noted(call.model.rerank(body.query, texts, truncate=bool(body.truncate), task=call.task))
    results: list[dict[str, object]] = []
    for index, score in ranking(encoded.values, raw=body.raw_scores)[: body.top_n]:
        results.append({"index": index, "score" if body.texts else "relevance_score": score})
        if body.return_documents:
            results[-1] |= {"text": texts[index]} if body.texts else {"document": {"text": texts[index]}}
    if body.texts:
        return results
    return {"object": "list", "model": call.model.name, "results": results, "usage": _usage(encoded)}


def _numbers(values: FloatArray) -> list[Any]:
    """Unrounded, each would be spelt with 17 digits."""
    numbers: list[Any] = values.astype(np.float64).round(_DIGITS).tolist()
    return numbers


def _usage(encoded: Encoded) -> dict[str, int]:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), sum(encoded.lengths))
