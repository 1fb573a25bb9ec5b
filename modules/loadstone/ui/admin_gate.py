"""Keeps Gradio's own routes for administrators, but for the events that are open to all."""

import json
from contextlib import suppress

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from loadstone.errors import ForbiddenError
from loadstone.people import acting, require_admin
from loadstone.ui.wiring import Page

_GRADIO = "/gradio_api/"
_FOR_ALL = ("info", "heartbeat", "startup-events", "app_id")  # what its page asks for as it opens


class AdminGate:
    def __init__(self, app: ASGIApp, page: Page) -> None:
        self._app, self._page = app, page

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, pending = scope.get("path", ""), list[Message]()
        route = path.removeprefix(_GRADIO).partition("/")[0]
        is_open = not path.startswith(_GRADIO) or route in _FOR_ALL
        if route == "run" and not (is_open or acting().is_admin):
            pending.append(await receive())  # the guard has made the body one message
            with suppress(ValueError, AttributeError, RecursionError):
                is_open = self._page.is_open(json.loads(pending[0].get("body", b"")).get("fn_index"))
        try:
            if not is_open:
                require_admin("do that")
        except ForbiddenError as error:
            await JSONResponse({"error": str(error)}, error.status)(scope, receive, send)  # Gradio's shape
            return

        async def replay() -> Message:
            return pending.pop() if pending else await receive()

        await self._app(scope, replay, send)
