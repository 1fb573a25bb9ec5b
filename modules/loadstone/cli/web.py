"""Runs the API and the UI on one socket."""

import logging
import signal
import socket
import threading
import webbrowser

import uvicorn
from starlette.responses import RedirectResponse

from loadstone.api.access import Access
from loadstone.api.app import create_app
from loadstone.api.auth.user_routes import user_routes
from loadstone.imports import quick_imports
from loadstone.shared import SharedState

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, shared: SharedState, open_browser: bool) -> None:
        super().__init__(config)
        self._shared, self._open_browser = shared, open_browser

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        address = f"http://127.0.0.1:{sockets[0].getsockname()[1] if sockets else self.config.port}"
        log.info("Loadstone is running at %s (API: %s/v1). Press Ctrl+C to stop it.", address, address)
        if self._open_browser:
            threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Ends the replies first, so that their connections close by themselves.
        self._shared.workspaces.stop()
        self._shared.models.close()
        await super().shutdown(sockets)


def serve_until_stopped(
    shared: SharedState, access: Access, listener: socket.socket, *, with_ui: bool, open_browser: bool
) -> None:
    app = create_app(shared, access)
    if with_ui:
        with quick_imports():
            from loadstone.ui.app import mount_ui
        app.include_router(user_routes(app.state.accounts, shared))
        mount_ui(app, shared, app.state.accounts)
    else:
        app.add_api_route("/", lambda: RedirectResponse("docs"))
    config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=2, timeout_keep_alive=75)
    if threading.current_thread() is threading.main_thread():
        # uvicorn raises the signal again once it has stopped. The default handlers would skip our clean-up.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
    _Server(config, shared, open_browser).run([listener])
