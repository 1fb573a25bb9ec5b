"""Puts the API together."""

from fastapi import FastAPI, Request
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from loadstone.api.access import Access
from loadstone.api.completions import CompletionRoutes
from loadstone.api.errors import error_response
from loadstone.api.extension_routes import extension_routes
from loadstone.api.guard import Guard
from loadstone.api.models import model_routes
from loadstone.errors import LoadstoneError, NotFoundError, WorkerError
from loadstone.shared import SharedState


def create_app(shared: SharedState, access: Access) -> FastAPI:
    # FastAPI's documentation pages load their scripts from another host.
    app = FastAPI(title="Loadstone", docs_url=None, redoc_url=None, openapi_url=None)
    if access.origins:
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
    app.add_middleware(Guard, access=access, limits=shared.settings.limits)

    @app.exception_handler(LoadstoneError)
    async def refuse(_: Request, error: LoadstoneError) -> Response:
        return error_response(error)

    @app.exception_handler(Exception)
    async def fail(_: Request, error: Exception) -> Response:
        return error_response(WorkerError(f"Loadstone failed: {type(error).__name__}. Its log has the details."))

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    app.include_router(model_routes(shared))
    app.include_router(extension_routes(shared.extensions))
    app.include_router(CompletionRoutes(shared).router)

    @app.api_route("/v1/{path:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
    async def unknown(request: Request, path: str) -> Response:
        raise NotFoundError(f"There is no route {request.method} /v1/{path}.")

    return app
