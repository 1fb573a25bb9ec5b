"""Carries the engine's events to an HTTP client, streamed or whole."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar
from urllib.parse import quote

import anyio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from loadstone.api.backlog import Backlog
from loadstone.api.errors import error_response
from loadstone.api.wire import FEW_SCORES, Wire, count_scores, to_json
from loadstone.engine.events import End, Failure, Waiting
from loadstone.errors import CancelledError, LoadstoneError, TooLargeError
from loadstone.generation.parser import ParsedDelta
from loadstone.generation.pipeline import ReplyEvent
from loadstone.models.residency import Lease
from loadstone.settings import Limits, limit_hint
from loadstone.units import format_bytes

T = TypeVar("T")

_LOOK_SECONDS = 0.5
_PATIENCE_SECONDS = 2  # with a reader that has stalled, while a switch is waiting for its model


@dataclass(frozen=True)
class Admission:
    """What a request holds while it is answered."""

    lease: Lease
    at_once: int  # how many of its replies may be with the model
    leave: Callable[[], None]  # gives back the lease, and its places in the queue


def too_many_logprobs(limits: Limits) -> TooLargeError:
    return TooLargeError(
        f"The answer would hold more than {limits.reply_logprobs:,} alternative tokens. Ask for fewer logprobs, "
        f"replies or tokens at a time. {limit_hint('reply_logprobs')}"
    )


class GenerationResponse(Response):
    """However it ends, even by the client going away, its replies are cancelled and its admission is given back."""

    def __init__(
        self,
        wire: Wire,
        streams: bool,
        admission: Admission,
        limits: Limits,
        headers: Mapping[str, str],
        warnings: Sequence[str],
    ) -> None:
        super().__init__()
        self._wire, self._choices, self._streams = wire, wire.choices, streams
        self._admission, self._limits, self._headers_out, self._warnings = admission, limits, headers, warnings
        self._events: asyncio.Queue[tuple[int, ReplyEvent]] = asyncio.Queue()
        self._arrived, self._is_collecting = deque[tuple[int, ReplyEvent]](), False
        self._cancels: dict[int, Callable[[], None]] = {}  # of the choices that are with the model
        self._unstarted = deque(range(len(self._choices)))
        self._loop = asyncio.get_running_loop()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tasks: list[asyncio.Task[None]] = []
        try:
            self._start_more()
            answer = self._stream(send) if self._streams else self._whole(scope, receive, send)
            tasks = [asyncio.create_task(answer), asyncio.create_task(_disconnection(receive))]
            for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            self._stop()
            self._admission.leave()

    def _start_more(self) -> None:
        while self._unstarted and len(self._cancels) < self._admission.at_once:
            index = self._unstarted.popleft()
            self._cancels[index] = self._choices[index].generation.start(partial(self._listen, index), hold=True)

    def _stop(self) -> None:
        self._unstarted.clear()
        while self._cancels:
            self._cancels.popitem()[1]()
        self._admission.lease.release()

    def _listen(self, index: int, event: ReplyEvent) -> None:
        """On any thread. Waking the loop for each of a bundle's events would have the two threads take turns."""
        self._arrived.append((index, event))
        if not self._is_collecting:
            self._is_collecting = True
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._collect)

    def _collect(self) -> None:
        self._is_collecting = False
        while self._arrived:
            self._events.put_nowait(self._arrived.popleft())

    async def _progress(self) -> AsyncIterator[tuple[int, Waiting | ParsedDelta | End]]:
        """The model is let go as soon as it has no more to do, whatever the client has read by then."""
        try:
            while self._cancels:
                index, event = await self._events.get()
                if isinstance(event, Failure):
                    raise event.error
                if isinstance(event, End):
                    self._choices[index].end = event
                    del self._cancels[index]
                    self._start_more()
                yield index, event
        finally:
            self._stop()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        alternatives = scores = 0
        try:
            async for index, event in self._progress():
                if isinstance(event, ParsedDelta):
                    new = self._choices[index].take(event).scores
                    self._choices[index].scores += new
                    alternatives += sum(len(score.alternatives) for score in new)
                    scores += count_scores(new)
                if alternatives > self._limits.reply_logprobs:
                    self._stop()
                    raise too_many_logprobs(self._limits)
            body = await _spell(lambda: to_json(self._wire.whole(), scores).encode(), scores)
            response = Response(body, headers=self._all_headers(), media_type="application/json")
        except LoadstoneError as error:
            response = error_response(error, scope["path"])
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        headers = {"content-type": self._wire.media_type, "cache-control": "no-cache", **self._all_headers()}
        raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw})
        backlog = Backlog()
        async with asyncio.TaskGroup() as group:
            writing, sending = group.create_task(self._write(backlog)), group.create_task(backlog.send_all(send))
            while (await asyncio.wait([sending], timeout=_LOOK_SECONDS))[1]:
                if backlog.stalled_seconds > self._limits.stall_seconds:
                    writing.cancel()
                    sending.cancel()
                elif backlog.stalled_seconds > _PATIENCE_SECONDS and self._admission.lease.is_wanted_back:
                    why = "The reply was cut short to load another model, as the client had stopped reading it."
                    self._events.put_nowait((0, Failure(CancelledError(why))))

    async def _write(self, backlog: Backlog) -> None:
        wire = self._wire
        backlog.add(wire.opening())
        try:
            async for index, event in self._progress():
                if isinstance(event, Waiting):
                    backlog.add(wire.waiting(event))
                    continue
                if backlog.size > self._limits.unread_bytes:
                    self._stop()
                    raise TooLargeError(
                        f"The reply was cut short, as the client was {format_bytes(backlog.size)} behind in reading "
                        f"it. {limit_hint('unread_bytes')}"
                    )
                if isinstance(event, End):
                    backlog.add(wire.end(index))
                elif (
                    (new := self._choices[index].take(event)).reasoning
                    or new.answer
                    or new.pieces
                    or new.calls
                    or new.scores
                ):
                    backlog.add(await _spell(partial(wire.part, index, new), count_scores(new.scores)))
            backlog.add(wire.closing())
        except LoadstoneError as error:
            backlog.add(wire.failure(error))
        backlog.finish()

    def _all_headers(self) -> dict[str, str]:
        notes = (note for choice in self._choices for note in choice.generation.chain.notes)
        warnings = " ".join(dict.fromkeys((*self._warnings, *notes)))
        warning = {"X-Loadstone-Warning": quote(warnings[:1000], " ,.", errors="replace")} if warnings else {}
        return {**self._headers_out, **warning}


async def _spell(work: Callable[[], T], scores: int) -> T:
    """Many scores take seconds to spell, and the event loop serves everyone."""
    return work() if scores <= FEW_SCORES else await anyio.to_thread.run_sync(work)


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
