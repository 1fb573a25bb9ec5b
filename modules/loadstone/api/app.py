"""Puts the API together."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from loadstone.api.access import Access
from loadstone.api.anthropic import anthropic_routes
from loadstone.api.auth.accounts import Accounts
from loadstone.api.auth.sign_in import sign_in_routes
from loadstone.api.documentation import documentation_routes
from loadstone.api.embeddings import embedding_routes
from loadstone.api.errors import error_response
from loadstone.api.extension_routes import extension_routes
from loadstone.api.guard import Guard
from loadstone.api.jobs import job_routes
from loadstone.api.llama_server.routes import llama_server_routes
from loadstone.api.metrics import metrics_routes
from loadstone.api.models import model_routes
from loadstone.api.ollama.routes import ollama_routes
from loadstone.api.openai.routes import openai_routes
from loadstone.api.other_paths import OtherPaths
from loadstone.api.pacing import BodyPacer
from loadstone.api.replies import Replies
from loadstone.api.responses.routes import responses_routes
from loadstone.api.soft_prompts import soft_prompt_routes
from loadstone.api.tokens import token_routes
from loadstone.api.validation import sentence
from loadstone.errors import LoadstoneError, NotFoundError, WorkerError
from loadstone.shared import SharedState


def create_app(shared: SharedState, access: Access) -> FastAPI:
    app = FastAPI(title="Loadstone", docs_url=None, redoc_url=None, openapi_url=None)
    app.state.body_pacer = BodyPacer()
    app.add_middleware(OtherPaths)
    if access.origins:
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
    accounts = app.state.accounts = Accounts(access, shared.settings.data_dir)
    app.add_middleware(Guard, accounts=accounts, limits=shared.settings.limits)

    @app.exception_handler(LoadstoneError)
    async def refuse(request: Request, error: LoadstoneError) -> Response:
        return error_response(error, request.url.path)

    @app.exception_handler(RequestValidationError)
    async def refuse_parameter(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        return error_response(LoadstoneError(sentence(first["loc"][-1], [first])), request.url.path)

    @app.exception_handler(Exception)
    async def fail(request: Request, error: Exception) -> Response:
        failure = WorkerError(f"Loadstone failed: {type(error).__name__}. Its log has the details.")
        return error_response(failure, request.url.path)

    @app.get("/health", tags=["Server"])
    async def health() -> dict[str, str]:
        """It answers once the app is up, and needs no sign-in."""
        return {"status": "ok"}

    replies, limits = Replies(shared), shared.settings.limits
    for router in (
        openai_routes(replies, limits), anthropic_routes(replies, limits), ollama_routes(shared, replies),
        model_routes(shared), token_routes(replies, limits), soft_prompt_routes(shared), job_routes(shared),
        metrics_routes(shared.models), sign_in_routes(accounts), responses_routes(replies, limits),
        llama_server_routes(shared, replies), embedding_routes(shared.selection, limits),
    ):  # fmt: skip
        app.include_router(router)
    app.include_router(documentation_routes(app))
    app.include_router(extension_routes(shared.extensions))

    async def unknown(request: Request) -> Response:
        raise NotFoundError(f"There is no route {request.method} {request.url.path}.")

    for prefix in ("/v1", "/api"):
        app.add_api_route(f"{prefix}/{{path:path}}", unknown, methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
    return app
