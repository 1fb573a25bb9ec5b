"""`/v1/completions` and `/v1/chat/completions`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from urllib.parse import quote

import anyio
from fastapi import APIRouter
from fastapi import Request as HttpRequest
from starlette.responses import Response

from loadstone.api.bodies import ChatBody, CompletionBody, GenerationBody, parse_body
from loadstone.api.generation import Choice, GenerationResponse
from loadstone.api.shapes import ChatShape, CompletionShape, Shape
from loadstone.chat.run import ChatOrder
from loadstone.engine.messages import Request, Sampling
from loadstone.engine.model import Model
from loadstone.errors import BusyError, LoadstoneError
from loadstone.settings import limit_hint
from loadstone.shared import SharedState
from loadstone.softprompts.mixing import names_in

log = logging.getLogger(__name__)

Build = Callable[[Model, Request], list[Choice]]


class CompletionRoutes:
    def __init__(self, shared: SharedState) -> None:
        self._shared, self._limits = shared, shared.settings.limits
        self._open = 0  # replies running or waiting; touched only on the event loop
        # Threads of their own, so that requests waiting for a model cannot starve the UI.
        self._threads = anyio.CapacityLimiter(self._limits.waiting_requests + 1)
        self.router = APIRouter()
        self.router.add_api_route("/v1/completions", self.completions, methods=["POST"])
        self.router.add_api_route("/v1/chat/completions", self.chat, methods=["POST"])

    async def completions(self, http: HttpRequest) -> Response:
        body = await anyio.to_thread.run_sync(parse_body, CompletionBody, await http.body(), self._limits)
        prompts = body.prompts()

        def build(model: Model, base: Request) -> list[Choice]:
            new_run = partial(self._shared.new_run, model, is_chat=False)
            return [Choice(new_run().text(one, base), one if isinstance(one, str) else None) for one in prompts]

        base = Request((), max_tokens=body.max_tokens, logprobs=body.logprobs, echo=bool(body.echo))
        return await self._respond(body, CompletionShape(body.logprobs is not None), base, len(prompts), build)

    async def chat(self, http: HttpRequest) -> Response:
        body = await anyio.to_thread.run_sync(parse_body, ChatBody, await http.body(), self._limits)
        turns = [message.turn() for message in body.messages]
        if body.top_logprobs and not body.logprobs:
            raise LoadstoneError("`top_logprobs` needs `logprobs` to be true.")

        def build(model: Model, base: Request) -> list[Choice]:
            return [Choice(self._shared.new_run(model, is_chat=True).chat(ChatOrder(turns), base))]

        most = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        base = Request((), max_tokens=most, logprobs=(body.top_logprobs or 0) if body.logprobs else None)
        return await self._respond(body, ChatShape(bool(body.logprobs)), base, 1, build)

    async def _respond(self, body: GenerationBody, shape: Shape, base: Request, prompts: int, build: Build) -> Response:
        # What can be refused without a model is refused before one is loaded for it.
        base = replace(base, stop=body.stop_strings(), speculation=body.speculation is not False)
        Sampling.of({name: value for name, value in body.sampling().items() if value is not None})
        headers = {}
        if unknown := body.unknown_fields():
            headers["X-Loadstone-Ignored"] = ",".join(quote(name[:64]) for name in unknown[:64])
            log.warning("A request had fields that mean nothing here: %s", headers["X-Loadstone-Ignored"])
        with ExitStack() as held:
            self._admit(prompts * (body.n or 1), held)
            prepare = partial(self._prepare, body, base, build, held)
            model, choices, warnings = await anyio.to_thread.run_sync(prepare, limiter=self._threads)
            return GenerationResponse(model, body, shape, choices, held.pop_all().close, headers, warnings)

    def _admit(self, count: int, held: ExitStack) -> None:
        if self._open + count > self._limits.waiting_requests:
            raise BusyError(
                f"More than {self._limits.waiting_requests} replies would be waiting. Try again later. "
                + limit_hint("waiting_requests")
            )

        def leave() -> None:
            self._open -= count

        self._open += count
        held.callback(leave)

    def _prepare(
        self, body: GenerationBody, base: Request, build: Build, held: ExitStack
    ) -> tuple[Model, list[Choice], list[str]]:
        for name in names_in(mix := body.mix()):
            self._shared.soft_prompts.get(name)
        model = held.enter_context(self._shared.models.lease(body.model))
        rows = self._shared.prompter.rows(model, mix)
        choices = build(model, replace(base, sampling=model.sampling(**body.sampling()), rows=rows))
        for choice in choices:
            model.check(choice.run.prompt.request)
        copies = [copy for choice in choices for copy in _copies(choice, body.n or 1)]
        return model, copies, self._shared.prompter.warnings(model, mix)


def _copies(choice: Choice, count: int) -> Iterator[Choice]:
    seed = choice.run.prompt.request.sampling.seed
    for number in range(count):
        yield Choice(choice.run.with_seed(None if seed is None else seed + number), choice.prompt_text)
