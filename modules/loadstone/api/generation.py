"""Carries the engine's events to an HTTP client, streamed or whole."""

import asyncio
import json
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from urllib.parse import quote

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from loadstone.api.bodies import GenerationBody
from loadstone.api.errors import error_body, error_response
from loadstone.api.shapes import Json, Shape, usage
from loadstone.chat.run import Run
from loadstone.engine.messages import Delta, End, Event, Failure, TokenScore, Waiting
from loadstone.engine.model import Model
from loadstone.errors import LoadstoneError

_MOST_LINES = 64


@dataclass
class Choice:
    run: Run
    prompt_text: str | None = None  # what to echo, where the client sent text
    echoed: int = 0
    deltas: list[Delta] = field(default_factory=list)
    end: End | None = None

    def placed(self, delta: Delta) -> Delta:
        """Echoes the prompt as it was sent, and counts the reply's offsets from its end."""
        if delta.echo:
            delta = delta if self.prompt_text is None else replace(delta, text=self.prompt_text)
            self.echoed = len(delta.text)
            return delta
        if not self.echoed:
            return delta
        return replace(delta, scores=tuple(replace(s, offset=s.offset + self.echoed) for s in delta.scores))


class GenerationResponse(Response):
    """However it ends, even by the client going away, its replies are cancelled and `release` is called."""

    def __init__(
        self,
        model: Model,
        body: GenerationBody,
        shape: Shape,
        choices: Sequence[Choice],
        release: Callable[[], None],
        headers: Mapping[str, str],
        warnings: Sequence[str],
    ) -> None:
        super().__init__()
        self._body, self._shape, self._choices = body, shape, choices
        self._release, self._headers_out, self._warnings = release, headers, warnings
        self._common = {"id": f"{shape.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model.name}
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
            answer = self._stream(send) if self._body.stream else self._whole(scope, receive, send)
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

    async def _progress(self) -> AsyncIterator[tuple[int, Waiting | Delta | End]]:
        for _ in self._choices:
            while True:
                index, event = await self._events.get()
                if isinstance(event, Failure):
                    raise event.error
                if isinstance(event, End):
                    self._choices[index].end = event
                    break
                yield index, self._choices[index].placed(event) if isinstance(event, Delta) else event
            if all(choice.end for choice in self._choices):
                self._release()  # a slow reader must not hold up a switch
            yield index, event

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for index, event in self._progress():
                if isinstance(event, Delta):
                    self._choices[index].deltas.append(event)
        except LoadstoneError as error:
            await error_response(error)(scope, receive, send)
            return
        choices = []
        for index, choice in enumerate(self._choices):
            text = "".join(delta.text for delta in choice.deltas)
            scores: list[TokenScore] = [score for delta in choice.deltas for score in delta.scores]
            choices.append(self._shape.choice(index, text, scores, choice.end.reason if choice.end else None, "whole"))
        body = self._common | {"object": self._shape.whole_object, "choices": choices, "usage": self._usage()}
        await JSONResponse(body, headers=self._all_headers())(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        headers = {
            "content-type": "text/event-stream; charset=utf-8",
            "cache-control": "no-cache",
            **self._all_headers(),
        }
        raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw})

        lines: list[str] = []

        async def write(*new: str) -> None:
            """Events arrive in bundles, and leave so: each write wakes the client, which may share these cores."""
            lines.extend(f"{line}\n\n" for line in new)
            if lines and (self._events.empty() or len(lines) >= _MOST_LINES):
                body = "".join(lines).encode()
                lines.clear()
                await send({"type": "http.response.body", "body": body, "more_body": True})

        common, started = self._common | {"object": self._shape.chunk_object}, set[int]()
        options = self._body.stream_options
        try:
            async for index, event in self._progress():
                if isinstance(event, Waiting):  # only if asked for: a simple client may take every line for JSON
                    comment = f": queue_position {event.place}" if event.place else f": prompt_read {event.read:.2f}"
                    await write(*[comment] if options and options.include_progress else [])
                    continue
                part = "next" if index in started else "first"
                started.add(index)
                if isinstance(event, Delta):
                    choice = self._shape.choice(index, event.text, event.scores, None, part)
                else:
                    choice = self._shape.choice(index, "", (), event.reason, part)
                await write(_data(common | {"choices": [choice]}))
            if options and options.include_usage:
                await write(_data(common | {"choices": [], "usage": self._usage()}))
        except LoadstoneError as error:
            await write(_data(error_body(error)))
        await send({"type": "http.response.body", "body": "".join([*lines, "data: [DONE]\n\n"]).encode()})

    def _all_headers(self) -> dict[str, str]:
        notes = (note for choice in self._choices for note in choice.run.chain.notes)
        warnings = " ".join(dict.fromkeys((*self._warnings, *notes)))
        warning = {"X-Loadstone-Warning": quote(warnings[:1000], " ,.", errors="replace")} if warnings else {}
        return {**self._headers_out, **warning}

    def _usage(self) -> Json:
        return usage([choice.end for choice in self._choices if choice.end], self._body.n or 1)


def _data(data: Json) -> str:
    return f"data: {json.dumps(data)}"


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
