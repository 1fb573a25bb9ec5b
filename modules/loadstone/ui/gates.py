"""The middleware in front of the page's routes."""

import json
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from loadstone.errors import ForbiddenError
from loadstone.people import acting, require_admin
from loadstone.ui.live_page import LivePage

_GRADIO = "/gradio_api/"
_FOR_ALL = ("info", "heartbeat", "startup-events", "app_id")  # what its page asks for as it opens
_HEADER = "Loadstone-Page"  # connection.js sends it, and reloads the page when an answer has it
_STALE = {"error": "Connection errored out. "}  # on these very words, Gradio's own client reloads the page too


class AdminGate:
    """Keeps Gradio's own routes for administrators, but for the events that are open to all."""

    def __init__(self, app: ASGIApp, live: LivePage) -> None:
        self._app, self._live = app, live

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, pending = scope.get("path", ""), list[Message]()
        route = path.removeprefix(_GRADIO).partition("/")[0]
        is_open = not path.startswith(_GRADIO) or route in _FOR_ALL
        if route == "run" and not (is_open or acting().is_admin):
            pending.append(await receive())  # the guard has made the body one message
            with suppress(ValueError, AttributeError, RecursionError):
                is_open = self._live.page.is_open(json.loads(pending[0].get("body", b"")).get("fn_index"))
        try:
            if not is_open:
                require_admin("do that")
        except ForbiddenError as error:
            await JSONResponse({"error": str(error)}, error.status)(scope, receive, send)  # Gradio's shape
            return

        async def replay() -> Message:
            return pending.pop() if pending else await receive()

        await self._app(scope, replay, send)


class StaleGate:
    """Turns away a page that was built by another server, or for another person.

    Gradio calls a handler by its number, and other extensions or another version number them differently.
    """

    def __init__(self, app: ASGIApp, live: LivePage) -> None:
        self._app, self._live = app, live

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and self._is_stale(scope["path"], Headers(scope=scope)):
            await JSONResponse(_STALE, 409, {_HEADER: "stale"})(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _is_stale(self, path: str, headers: Headers) -> bool:
        if _HEADER in headers and path.startswith(("/ui/", "/gradio_api/", "/extensions/")):
            return headers[_HEADER] != self._live.page.identity
        # A browser must say which page an event is from. Programs send no Origin.
        return "origin" in headers and path.startswith(("/gradio_api/run/", "/gradio_api/queue/join"))
