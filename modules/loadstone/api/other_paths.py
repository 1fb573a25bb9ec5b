"""The other paths at which clients of llama-server and Ollama look for our routes."""

from starlette.types import ASGIApp, Receive, Scope, Send

_WITHOUT_V1 = (
    "/models", "/chat/completions", "/chat/completions/input_tokens", "/responses", "/responses/input_tokens",
    "/rerank",
)  # fmt: skip
_PATHS = {path: f"/v1{path}" for path in _WITHOUT_V1} | {
    "/completions": "/completion",
    "/reranking": "/v1/rerank",
    "/v1/reranking": "/v1/rerank",
    "/v1/health": "/health",
}


class OtherPaths:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (scope.get("method"), scope.get("path")) == ("HEAD", "/"):  # `ollama` asks that before every command
            scope = {**scope, "method": "GET", "path": "/health"}
        elif path := _PATHS.get(scope.get("path", "")):
            scope = {**scope, "path": path}
        await self._app(scope, receive, send)
