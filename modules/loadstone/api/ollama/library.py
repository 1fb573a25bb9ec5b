"""Ollama's `pull`, `copy` and `delete`."""

import hashlib
import json
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass

import anyio
from fastapi import APIRouter, Request
from pydantic import BaseModel
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from loadstone.api.bodies import described, read_body
from loadstone.api.errors import ollama_error
from loadstone.api.ollama.listing import OllamaModelBody
from loadstone.api.ollama.wire import OllamaWire
from loadstone.api.wire import Json
from loadstone.errors import CancelledError, LoadstoneError, NotFoundError
from loadstone.models.catalog.hub import DownloadError
from loadstone.models.downloads import DownloadJob
from loadstone.models.library import ModelLibrary
from loadstone.people import require_admin
from loadstone.settings import Alias
from loadstone.shared import SharedState

_HUB_NAME = re.compile(r"(?:(?:https?://)?(?:hf|huggingface)\.co/)?([\w-][\w.-]*/[\w.-]+)(?::([\w.-]+))?", re.I)
_LOOK_SECONDS = 0.2
_SUCCESS = {"status": "success"}


class PullBody(OllamaModelBody):
    stream: bool | None = True


class CopyBody(BaseModel):
    source: str
    destination: str


@dataclass(frozen=True)
class HubName:
    repository: str
    tag: str  # a quantization, a file, or "latest"

    @classmethod
    def of(cls, name: str) -> "HubName | None":
        found = _HUB_NAME.fullmatch(name)
        return cls(found[1], found[2] or "latest") if found else None


class _Library:
    """A model that is pulled keeps its own name. The name that it was pulled by becomes an alias of that."""

    def __init__(self, shared: SharedState) -> None:
        self._shared, self._files = shared, ModelLibrary(shared.models, shared.jobs)

    def pull(self, name: str) -> DownloadJob | None:
        """None if the model is here, as clients pull one before they use it."""
        shared, alias = self._shared, self._alias(name)
        entry = shared.catalog.find(alias.target if alias and alias.target else name)
        if entry and not entry.incomplete:
            return None
        if hub := HubName.of(name):
            require_admin("download a model")
            return shared.downloads.start(hub.repository, hub.tag)
        with suppress(NotFoundError):
            if not entry:
                shared.selection.resolve(name)  # a pattern may stand for it
                return None
        raise NotFoundError(
            f"'{name[:200]}' is no name on Hugging Face, and Loadstone does not pull from Ollama's registry. Give one "
            "such as hf.co/bartowski/Llama-3.2-3B-Instruct-GGUF:Q4_K_M."
        )

    def name_pulled(self, name: str, job: DownloadJob) -> None:
        if job.state != "done" or not job.result:
            raise DownloadError(job.detail) if job.state == "failed" else CancelledError(f"{job.title} was cancelled.")
        if not self._shared.catalog.find(name):
            self._shared.preferences.add_alias(name, job.result, overwrite=True)

    def copy(self, source: str, destination: str) -> None:
        require_admin("copy a model")
        self._files.copy(self._shared.selection.entry_of(source).name, destination)

    def delete(self, name: str) -> None:
        """Any other alias than the name of a pull goes by itself, and a pattern never leads to a model's files."""
        require_admin("delete a model")
        shared = self._shared
        alias = None if shared.catalog.find(name) else self._alias(name)
        if alias and not (_was_pulled_by(alias) and shared.catalog.find(alias.target or "")):
            shared.preferences.remove_alias(name)
            return
        deleted = self._files.delete(str(alias.target) if alias else name).entry.name
        for one in shared.preferences.saved.aliases:
            if one.target == deleted and _was_pulled_by(one):
                shared.preferences.remove_alias(one.pattern)

    def _alias(self, name: str) -> Alias | None:
        wanted, aliases = name.casefold().removesuffix(":latest"), self._shared.preferences.aliases
        return next((one for one in aliases if one.pattern.casefold().removesuffix(":latest") == wanted), None)


def _was_pulled_by(alias: Alias) -> bool:
    hub = HubName.of(alias.pattern)
    return bool(hub and f"{alias.target}/".casefold().startswith(f"{hub.repository}/".casefold()))


def library_routes(shared: SharedState) -> APIRouter:
    router, limits, library = APIRouter(), shared.settings.limits, _Library(shared)

    async def progress(name: str, job: DownloadJob | None, http: Request) -> AsyncIterator[Json]:
        yield {"status": "pulling manifest"}
        while job and not job.ended.is_set():
            if await http.is_disconnected():
                job.cancel()
            elif job.total_bytes:
                yield _pulling(job)
            await anyio.sleep(_LOOK_SECONDS)
        if job:
            await anyio.to_thread.run_sync(library.name_pulled, name, job)
            yield _pulling(job)
        yield _SUCCESS

    async def lines(steps: AsyncIterator[Json]) -> AsyncIterator[str]:
        try:
            async for step in steps:
                yield json.dumps(step) + "\n"
        except LoadstoneError as error:
            yield json.dumps(ollama_error(error)) + "\n"

    @router.post("/pull", **described(PullBody))
    async def pull(http: Request) -> Response:
        """Downloads `hf.co/ORG/REPO` or `hf.co/ORG/REPO:QUANTIZATION`. For administrators."""
        body = await read_body(PullBody, http, limits)
        job = await anyio.to_thread.run_sync(library.pull, body.model)
        steps = progress(body.model, job, http)
        if body.stream is not False:
            return _Pulling(lines(steps), job)
        async for _ in steps:
            pass
        return JSONResponse(_SUCCESS)

    @router.post("/copy", **described(CopyBody))
    async def copy(http: Request) -> Response:
        """A second model of the same files, which takes no more room on the same disk. For administrators."""
        body = await read_body(CopyBody, http, limits)
        await anyio.to_thread.run_sync(library.copy, body.source, body.destination)
        return Response()

    @router.delete("/delete", **described(OllamaModelBody))
    async def delete(http: Request) -> Response:
        """Deletes a model's files, unless they are in another app's store. For administrators."""
        await anyio.to_thread.run_sync(library.delete, (await read_body(OllamaModelBody, http, limits)).model)
        return Response()

    return router


class _Pulling(StreamingResponse):
    """As at Ollama, a client that goes away cancels its download. The next pull resumes it."""

    def __init__(self, lines: AsyncIterator[str], job: DownloadJob | None) -> None:
        super().__init__(lines, media_type=OllamaWire.media_type)
        self._job = job

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            if self._job and self._job.running:
                self._job.cancel()


def _pulling(job: DownloadJob) -> Json:
    """Clients draw a bar for each digest, and here all the files have one."""
    digest = hashlib.sha256(job.model_name.encode()).hexdigest()
    sizes = {"total": job.total_bytes, "completed": job.done_bytes}
    return {"status": f"pulling {digest[:12]}", "digest": f"sha256:{digest}", **sizes}
