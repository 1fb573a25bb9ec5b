"""`/extensions/NAME/PATH`: the routes that extensions add."""

import anyio
from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from loadstone.errors import NotFoundError
from loadstone.extension import HttpRequest, HttpResponse
from loadstone.extension.enabled import ExtensionError
from loadstone.extension.host import Extensions

_MOST_AT_ONCE = 16


def extension_routes(extensions: Extensions) -> APIRouter:
    router = APIRouter()
    threads = anyio.CapacityLimiter(_MOST_AT_ONCE)  # their own, so that a slow extension cannot starve the UI

    @router.api_route("/extensions/{name}/{path:path}", methods=["GET", "POST"])
    async def answer(http: Request, name: str, path: str) -> Response:
        one, request = extensions.get(name), HttpRequest(await http.body(), dict(http.query_params))
        if not one.is_on:
            raise ExtensionError(one.problem)
        if (handler := one.api.hooks.routes.get((http.method, path.strip("/")))) is None:
            raise NotFoundError(f"The extension {name} has no route {http.method} {path}.")

        def call() -> Response:
            with one.guarded(f"its route {path}"):
                result = handler(request)
                if isinstance(result, HttpResponse):
                    return Response(result.body, media_type=result.media_type)
                return JSONResponse(result)

        return await anyio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=threads)

    return router
