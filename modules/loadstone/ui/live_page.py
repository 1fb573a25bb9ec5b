"""Serves the Gradio page, and builds it again when the extensions that have a part in it change."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import anyio
from fastapi import FastAPI
from starlette.types import Receive, Scope, Send

from loadstone.ui.wiring import Page


class LivePage:
    """Gradio's components are fixed once it is mounted. So it gets an app of its own, which can be swapped.

    `build` mounts a page on the app that it is given. `contents` changes when it would build another. An open page
    then finds itself stale, as it does after a restart.
    """

    def __init__(self, app: FastAPI, build: Callable[[FastAPI], Page], contents: Callable[[], object]) -> None:
        self._app, self._build, self._contents = app, build, contents
        self._rebuilding, self._running = asyncio.Lock(), AsyncExitStack()
        self._holder, self.page, self._built_from = self._built()
        outer = app.router.lifespan_context

        @asynccontextmanager
        async def lifespan(_: FastAPI) -> AsyncIterator[Any]:
            async with outer(app) as state:
                self._running = await _started(self._holder, self.page)
                yield state
                await self._running.aclose()

        app.router.lifespan_context = lifespan
        app.mount("/", self)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._holder.routes[-1].handle(scope, receive, send)

    async def change(self, action: Callable[[], None]) -> None:
        """Runs what may change the contents. The old page answers until the new one is ready."""
        async with self._rebuilding:
            await anyio.to_thread.run_sync(action)
            if self._contents() == self._built_from:
                return
            holder, page, built_from = await anyio.to_thread.run_sync(self._built)
            old, self._running = self._running, await _started(holder, page)
            self._holder, self.page, self._built_from = holder, page, built_from
            await old.aclose()

    def _built(self) -> tuple[FastAPI, Page, object]:
        holder = FastAPI()
        holder.user_middleware = self._app.user_middleware  # never run from there, but Gradio looks for CORS in it
        return holder, self._build(holder), self._contents()  # after, as a panel may fail


async def _started(holder: FastAPI, page: Page) -> AsyncExitStack:
    running = AsyncExitStack()
    await running.enter_async_context(holder.router.lifespan_context(holder))
    running.callback(page._queue.close)
    return running
