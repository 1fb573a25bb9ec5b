"""`/v1/responses`."""

import json
from collections import defaultdict
from typing import Annotated, Literal

import anyio
from fastapi import APIRouter, Query
from fastapi import Request as HttpRequest
from starlette.responses import Response

from loadstone.api.bodies import described, pace, read_body
from loadstone.api.replies import Replies
from loadstone.api.responses.bodies import ResponsesBody
from loadstone.api.responses.store import Block, ResponseStore
from loadstone.api.responses.wire import ResponsesWire
from loadstone.api.wire import Json
from loadstone.errors import LoadstoneError, NotFoundError
from loadstone.people import acting
from loadstone.settings import Limits


def responses_routes(replies: Replies, limits: Limits) -> APIRouter:
    router = APIRouter(prefix="/v1/responses", tags=["OpenAI"])
    stores = defaultdict[str, ResponseStore](lambda: ResponseStore(limits))

    def own() -> ResponseStore:
        """On the event loop, so that a person's store is made once."""
        return stores[acting().name]

    async def recall(body: ResponsesBody, http: HttpRequest) -> tuple[Block, ...]:
        if body.previous_response_id:  # it costs what sending the conversation again would
            await pace(http, sum(block.size for block in own().get(body.previous_response_id).blocks))
        return await anyio.to_thread.run_sync(body.recall, own())

    @router.post("", **described(ResponsesBody))
    async def create(http: HttpRequest) -> Response:
        """A reply to `input`, which goes on from `previous_response_id` if there is one."""
        body, store = await read_body(ResponsesBody, http, limits), own()
        asked = await recall(body, http)
        wire = ResponsesWire(body, lambda response: store.add(response, asked) if asked else None)
        return await replies.respond(body, wire)

    @router.post("/input_tokens", **described(ResponsesBody))
    async def count_tokens(http: HttpRequest) -> Json:
        """The length of the prompt that this request makes."""
        body = await read_body(ResponsesBody, http, limits)
        body.store = False
        await recall(body, http)
        return {"object": "response.input_tokens", "input_tokens": await replies.count_tokens(body)}

    @router.get("/{response_id}")
    async def retrieve(response_id: str, stream: bool = False) -> Response:
        """One of your own, while it is kept."""
        if stream:
            raise LoadstoneError("A response cannot be streamed again. Leave `stream` out, to have it whole.")
        return Response(own().get(response_id).response, media_type="application/json")

    @router.delete("/{response_id}")
    async def delete(response_id: str) -> Json:
        """The responses that went on from it keep its items."""
        own().delete(response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    @router.get("/{response_id}/input_items")
    async def input_items(
        response_id: str,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Json:
        """The conversation that it answered."""
        items = [item for block in own().get(response_id).blocks[:-1] for item in block.items]
        items = items if order == "asc" else items[::-1]
        if after:
            # From the last with that id, so that paging ends even where a client has given one twice.
            ends = {item_id: at for at, (item_id, _) in enumerate(items, 1)}
            if after not in ends:
                raise NotFoundError(f"`after` names '{after[:80]}', which is no item of this response's input.")
            items = items[ends[after] :]
        page = items[:limit]
        first, last = (page[0][0], page[-1][0]) if page else (None, None)
        data = [json.loads(item) for _, item in page]
        return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(items) > limit}

    return router
