"""From what any protocol asks for to replies in progress."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

import anyio
from starlette.responses import Response

from loadstone.api.bodies import GenerationBody
from loadstone.api.generation import GenerationResponse
from loadstone.api.wire import Choice, Wire
from loadstone.chat.run import ChatOrder
from loadstone.chat.structured import Structure
from loadstone.engine.messages import Grammar, Request, Sampling
from loadstone.engine.model import Model
from loadstone.errors import BusyError
from loadstone.settings import limit_hint
from loadstone.shared import SharedState
from loadstone.softprompts.mixing import names_in

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Order:
    body: GenerationBody
    base: Request  # all but the prompt and the sampling
    sampling: Mapping[str, Any]  # None is the model's own
    structure: Structure
    prompts: ChatOrder | list[str] | list[list[int]]
    copies: int = 1


class Replies:
    def __init__(self, shared: SharedState) -> None:
        self._shared, self._most = shared, shared.settings.limits.waiting_requests
        self._open = 0  # replies running or waiting; touched only on the event loop
        # Threads of their own, so that requests waiting for a model cannot starve the UI.
        self._threads = anyio.CapacityLimiter(self._most + 1)

    async def respond(self, order: Order, wire: Wire) -> Response:
        headers = {}
        if unknown := order.body.unknown_fields():
            headers["X-Loadstone-Ignored"] = ",".join(quote(name[:64]) for name in unknown[:64])
            log.warning("A request had fields that mean nothing here: %s", headers["X-Loadstone-Ignored"])
        with ExitStack() as held:
            self._admit(order.copies * (1 if isinstance(order.prompts, ChatOrder) else len(order.prompts)), held)
            model, choices = await anyio.to_thread.run_sync(self._prepare, order, held, limiter=self._threads)
            for choice in choices:
                model.check(choice.run.prompt.request)
            wire.model, wire.choices = model.name, [one for choice in choices for one in _copies(choice, order.copies)]
            warnings = await anyio.to_thread.run_sync(self._shared.prompter.warnings, model, order.body.mix())
            return GenerationResponse(wire, bool(order.body.stream), held.pop_all().close, headers, warnings)

    async def count_tokens(self, order: Order) -> int:
        with ExitStack() as held:
            self._admit(1, held)
            _, (choice,) = await anyio.to_thread.run_sync(self._prepare, order, held, limiter=self._threads)
            return choice.run.prompt.request.length

    async def with_model(self, name: str | None, work: Callable[[Model], T]) -> T:
        def run() -> T:
            with self._shared.models.lease(name) as model:
                return work(model)

        with ExitStack() as held:
            self._admit(1, held)
            return await anyio.to_thread.run_sync(run, limiter=self._threads)

    def _admit(self, count: int, held: ExitStack) -> None:
        if self._open + count > self._most:
            raise BusyError(
                f"More than {self._most} replies would be waiting. Try again later. {limit_hint('waiting_requests')}"
            )

        def leave() -> None:
            self._open -= count

        self._open += count
        held.callback(leave)

    def _prepare(self, order: Order, held: ExitStack) -> tuple[Model, list[Choice]]:
        # What can be refused without a model is refused before one is loaded for it.
        shared = self._shared
        Sampling.of({name: value for name, value in order.sampling.items() if value is not None})
        for name in names_in(mix := order.body.mix()):
            shared.soft_prompts.get(name)
        grammar = order.structure.check()
        model = held.enter_context(shared.models.lease(order.body.model))
        base = replace(order.base, sampling=model.sampling(**order.sampling), rows=shared.prompter.rows(model, mix))
        if isinstance(order.prompts, ChatOrder):
            chat = replace(order.prompts, structure=order.structure)
            return model, [Choice(shared.new_run(model, is_chat=True).chat(chat, base))]
        base, new_run = (
            replace(base, grammar=Grammar(grammar) if grammar else None),
            partial(shared.new_run, model, is_chat=False),
        )
        return model, [
            Choice(new_run().text(one, base), one if isinstance(one, str) else None) for one in order.prompts
        ]


def _copies(choice: Choice, count: int) -> Iterator[Choice]:
    seed = choice.run.prompt.request.sampling.seed
    for number in range(count):
        yield Choice(choice.run.with_seed(None if seed is None else seed + number), choice.prompt_text)
