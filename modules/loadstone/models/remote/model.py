"""A model behind an OpenAI-compatible server. It needs no worker: one thread carries all of its replies."""

import asyncio
import logging
import re
import secrets
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace

import httpx2

from loadstone.engine.events import Delta, End, Event, Failure
from loadstone.engine.request import Request
from loadstone.engine.runtime import RuntimeFacts
from loadstone.engine.tokenizers.base import TokenizerInfo
from loadstone.errors import LoadstoneError, RemoteError
from loadstone.models.catalog.remotes import client_options, refusal, unreachable
from loadstone.models.model import Capabilities, Model
from loadstone.models.plan import LoadPlan, RemoteConfig
from loadstone.models.remote.chunks import Chunks
from loadstone.models.remote.dialects import body_of, cannot
from loadstone.people import acting
from loadstone.settings import limit_hint
from loadstone.units import MIB

log = logging.getLogger(__name__)

_LONGEST_LINE = 4 * MIB
# How Ollama, llama-server and vLLM say that a model, or the server as it was started, takes no tools.
_NO_TOOLS = re.compile("does not support tools|requires --jinja|requires --enable-auto-tool-choice")


class RemoteModel(Model):
    # Whether the model sees is for its server to say.
    capabilities = Capabilities(tokenizer=False, soft_prompts=False, logits=False, pictures=True)

    def __init__(self, load_plan: LoadPlan) -> None:
        assert isinstance(load_plan.runtime_config, RemoteConfig)
        self.load_plan, self._served, self._patience = (
            load_plan,
            load_plan.runtime_config.served,
            load_plan.runtime_config.patience,
        )
        self.runtime = RuntimeFacts(self._served.remote.url, load_plan.runtime_config.context_length, 0, 0, 0, 0)
        self.tokenizer = TokenizerInfo({}, {}, frozenset(), None, False, None)
        options = client_options(self._served.remote, self._patience)
        self._client = httpx2.AsyncClient(**options, limits=httpx2.Limits(max_connections=None))
        self._loop, self._lock = asyncio.new_event_loop(), threading.Lock()  # the lock guards `failure`
        self._owners: set[str] = set()
        self._stops: dict[asyncio.Task[None], asyncio.Event] = {}  # touched only on the loop
        self._thread = threading.Thread(target=self._loop.run_forever, name="remote", daemon=True)
        self._thread.start()

    def encode(self, text: str, most: int | None = None) -> tuple[int, ...]:
        raise self.cannot("work that needs the model's tokenizer", "Use a local model.")

    def pieces(self, tokens: tuple[int, ...]) -> tuple[bytes, ...]:
        raise self.cannot("work that needs the model's tokenizer", "Use a local model.")

    def cannot(self, what: str, cure: str = "Leave that out, or use a local model.") -> LoadstoneError:
        return cannot(self._served, what, cure)

    def adapt(self, load_plan: LoadPlan) -> None:
        raise self.cannot("a LoRA")

    def responds(self, timeout: float) -> bool:
        return True  # each reply finds out for itself

    def check(self, request: Request) -> None:
        body_of(self._served, request)

    def generate(self, request: Request, listener: Callable[[Event], None]) -> Callable[[], None]:
        request = replace(request, owner=acting().name)
        self.check(request)
        self._owners.add(request.owner)
        if request.sampling.seed is None:  # so that the reply can be had again
            request = replace(request, sampling=replace(request.sampling, seed=secrets.randbits(31)))
        stop = asyncio.Event()

        def start() -> None:
            task = self._loop.create_task(self._reply(request, listener, stop))
            self._stops[task] = stop
            task.add_done_callback(self._stops.pop)

        def cancel() -> None:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(stop.set)

        with self._lock:
            if (failure := self.failure) is None:
                self._loop.call_soon_threadsafe(start)
        if failure:
            listener(Failure(failure))
        return cancel

    def close(self, reason: LoadstoneError) -> None:
        with self._lock:
            if self.failure:
                return
            self.failure = reason
        asyncio.run_coroutine_threadsafe(self._end_all(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _end_all(self) -> None:
        for stop in self._stops.values():
            stop.set()
        await asyncio.gather(*self._stops, return_exceptions=True)
        await self._client.aclose()
        await self._loop.shutdown_asyncgens()

    async def _reply(self, request: Request, listener: Callable[[Event], None], stop: asyncio.Event) -> None:
        chunks = Chunks(self._served, request)
        reading, stopping = asyncio.create_task(self._read(request, chunks, listener)), asyncio.create_task(stop.wait())
        await asyncio.wait((reading, stopping), return_when=asyncio.FIRST_COMPLETED)
        stopping.cancel()
        reading.cancel()  # closes the connection, which is what stops the other server
        try:
            await reading
            listener(self._discreet(chunks.end()))
        except asyncio.CancelledError:
            listener(Failure(self.failure) if self.failure else self._discreet(chunks.end(cancelled=True)))
        except LoadstoneError as error:
            listener(Failure(error))
        except Exception as error:
            log.exception("A remote reply failed.")
            listener(Failure(RemoteError(f"The reply from {self._served.remote.name} failed: {type(error).__name__}.")))

    def _discreet(self, end: End) -> End:
        """The other server has one cache for all who use this one, so its count could tell of another's prompt."""
        return end if self._owners == {""} else replace(end, cached_tokens=0)

    async def _read(self, request: Request, chunks: Chunks, listener: Callable[[Event], None]) -> None:
        remote, source, (path, body) = self._served.remote, request.source, body_of(self._served, request)
        try:
            async with self._client.stream("POST", path, json=body) as response:
                if not response.is_success:
                    error = refusal(remote, response.status_code, await anext(response.aiter_bytes(2**16), b""))
                    if not (source and source.without_tools and _NO_TOOLS.search(str(error))):
                        raise error
                    await self._read(replace(request, source=source.without_tools), chunks, listener)
                    return
                if request.echo and source:
                    listener(Delta(source.fields["prompt"], echo=True))
                async for data in _events(response):
                    if delta := chunks.read(data):
                        listener(delta)
        except httpx2.ReadTimeout:
            raise RemoteError(
                f"The server {remote.name} has sent nothing for {self._patience} s. {limit_hint('remote_seconds')}"
            ) from None
        except httpx2.HTTPError as error:
            raise unreachable(remote, error) from None


async def _events(response: httpx2.Response) -> AsyncIterator[str]:
    """Not httpx's lines, which also break at Unicode's line separators. JSON may hold those as they are."""
    rest = b""
    async for part in response.aiter_bytes():
        *lines, rest = (rest + part).split(b"\n")
        if len(rest) > _LONGEST_LINE:
            raise RemoteError(f"{response.url.host} sends an endless line. Check the address.")
        for line in lines:
            field, _, data = line.decode(errors="replace").lstrip("\ufeff").partition(":")
            if field == "data" and data.strip() not in ("", "[DONE]"):
                yield data
