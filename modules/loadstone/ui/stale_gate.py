"""Turns away a page that was built by another server, or for another person.

Gradio calls a handler by its number, and other extensions or another version number them differently.
"""

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from loadstone.ui.wiring import Page

_HEADER = "Loadstone-Page"  # connection.js sends it, and reloads the page when an answer has it
# On these very words, Gradio's own client reloads the page too.
_STALE = {"error": "Connection errored out. "}


class StaleGate:
    def __init__(self, app: ASGIApp, page: Page) -> None:
        self._app, self._page = app, page

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and self._is_stale(scope["path"], Headers(scope=scope)):
            await JSONResponse(_STALE, 409, {_HEADER: "stale"})(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _is_stale(self, path: str, headers: Headers) -> bool:
        if _HEADER in headers and path.startswith(("/ui/", "/gradio_api/", "/extensions/")):
            return headers[_HEADER] != self._page.identity
        # A browser must say which page an event is from. Programs send no Origin.
        return "origin" in headers and path.startswith(("/gradio_api/run/", "/gradio_api/queue/join"))
