"""Carries the engine's events to an HTTP client, streamed or whole."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from urllib.parse import quote

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from loadstone.api.errors import error_response
from loadstone.api.wire import Wire
from loadstone.engine.messages import End, Event, Failure, Waiting
from loadstone.errors import LoadstoneError

_MOST_LINES = 64


class GenerationResponse(Response):
    """However it ends, even by the client going away, its replies are cancelled and `release` is called."""

    def __init__(
        self,
        wire: Wire,
        streams: bool,
        release: Callable[[], None],
        headers: Mapping[str, str],
        warnings: Sequence[str],
    ) -> None:
        super().__init__()
        self._wire, self._choices, self._streams = wire, wire.choices, streams
        self._release, self._headers_out, self._warnings = release, headers, warnings
        self._events: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop, cancels, tasks = asyncio.get_running_loop(), [], []

        arrived, is_called = deque[tuple[int, Event]](), False

        def collect() -> None:
            nonlocal is_called
            is_called = False
            while arrived:
                self._events.put_nowait(arrived.popleft())

        def listen(index: int, event: Event) -> None:
            """Waking the loop for each of a bundle's events would have the two threads take turns."""
            nonlocal is_called
            arrived.append((index, event))
            if not is_called:
                is_called = True
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(collect)

        try:
            for index, choice in enumerate(self._choices):
                cancels.append(choice.run.start(partial(listen, index), hold=True))
            answer = self._stream(send) if self._streams else self._whole(scope, receive, send)
            tasks = [asyncio.ensure_future(answer), asyncio.ensure_future(_disconnection(receive))]
            for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            for cancel, choice in zip(cancels, self._choices, strict=False):
                if choice.end is None:
                    cancel()
            self._release()

    async def _progress(self) -> AsyncIterator[list[str]]:
        """Each event's lines, if it streams."""
        wire, running = self._wire, len(self._choices)
        while running:
            index, event = await self._events.get()
            if isinstance(event, Failure):
                raise event.error
            if isinstance(event, Waiting):
                yield wire.waiting(event)
                continue
            new, scores = self._choices[index].take(event)
            if not (running := running - isinstance(event, End)):
                self._release()  # a slow reader must not hold up a switch
            if self._streams:
                lines = wire.part(index, new, scores) if new or scores else []
                yield lines + wire.end(index) if isinstance(event, End) else lines

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for _ in self._progress():
                pass
            response = JSONResponse(self._wire.whole(), headers=self._all_headers())
        except LoadstoneError as error:
            response = error_response(error, scope["path"])
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        headers = {"content-type": self._wire.media_type, "cache-control": "no-cache", **self._all_headers()}
        raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw})
        lines = self._wire.opening()
        try:
            async for new in self._progress():
                lines += new
                # Events arrive in bundles, and leave so: each write wakes the client, which may share these cores.
                if lines and (self._events.empty() or len(lines) >= _MOST_LINES):
                    body, lines = "".join(lines).encode(), []
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            lines += self._wire.closing()
        except LoadstoneError as error:
            lines += self._wire.failure(error)
        await send({"type": "http.response.body", "body": "".join(lines).encode()})

    def _all_headers(self) -> dict[str, str]:
        notes = (note for choice in self._choices for note in choice.run.chain.notes)
        warnings = " ".join(dict.fromkeys((*self._warnings, *notes)))
        warning = {"X-Loadstone-Warning": quote(warnings[:1000], " ,.", errors="replace")} if warnings else {}
        return {**self._headers_out, **warning}


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
