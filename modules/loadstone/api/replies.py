"""From what any protocol asks for to replies in progress."""

import logging
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

import anyio
from starlette.responses import Response

from loadstone.api.bodies import GenerationBody
from loadstone.api.generation import Admission, GenerationResponse, too_many_logprobs
from loadstone.api.wire import Choice, Wire
from loadstone.engine.request import Grammar, Request
from loadstone.engine.sampling import Sampling
from loadstone.errors import BusyError, TooLargeError
from loadstone.generation.pipeline import ChatOrder
from loadstone.generation.structured import Structure
from loadstone.models.model import Model
from loadstone.models.residency import Lease
from loadstone.people import acting
from loadstone.settings import limit_hint
from loadstone.shared import SharedState
from loadstone.softprompts.mixing import names_in

log = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_AT_ONCE = 32  # of one request's replies. That fills a batch


@dataclass(frozen=True)
class Order:
    body: GenerationBody
    base: Request  # all but the prompt and the sampling
    sampling: Mapping[str, Any]  # None is the model's own
    structure: Structure
    prompts: ChatOrder | list[str] | list[list[int]]
    copies: int = 1


class _Share:
    """One person's part of the server. Nobody can use up another's."""

    def __init__(self, most_waiting: int) -> None:
        self.waiting = 0  # replies running or waiting; touched only on the event loop
        # Threads of their own, so that requests waiting for a model cannot starve the UI.
        self.threads = anyio.CapacityLimiter(most_waiting + 1)
        # The template's process and the tokenizer are shared, and serve whoever comes first.
        self.prompting = threading.Semaphore(2)


class Replies:
    def __init__(self, shared: SharedState) -> None:
        self._shared, self._limits = shared, shared.settings.limits
        self._shares = defaultdict[str, _Share](lambda: _Share(self._limits.waiting_requests))

    async def respond(self, order: Order, wire: Wire) -> Response:
        headers = {}
        if unknown := order.body.unknown_fields():
            headers["X-Loadstone-Ignored"] = ",".join(quote(name[:64]) for name in unknown[:64])
            log.warning("A request had fields that mean nothing here: %s", headers["X-Loadstone-Ignored"])
        with ExitStack() as held:
            prompts = 1 if isinstance(order.prompts, ChatOrder) else len(order.prompts)
            at_once = self._admit(order.copies * prompts, held)
            lease, choices = await self._in_thread(partial(self._prepare, order, held))
            warnings = await self._in_thread(partial(self._check, order, lease.model, choices))
            wire.model = lease.model.name
            wire.choices = [one for choice in choices for one in _copies(choice, order.copies)]
            admission = Admission(lease, at_once, held.pop_all().close)
            return GenerationResponse(wire, bool(order.body.stream), admission, self._limits, headers, warnings)

    async def count_tokens(self, order: Order) -> int:
        with ExitStack() as held:
            self._admit(1, held)
            lease, (choice,) = await self._in_thread(partial(self._prepare, order, held))
            if (request := choice.run.prompt.request).length > lease.model.most_counted:
                lease.model.check(request)  # refuses a prompt that was not counted to its end
            return request.length

    async def with_model(self, name: str | None, work: Callable[[Model], T]) -> T:
        def run() -> T:
            with self._shared.selection.lease(name) as model, self._share.prompting:
                return work(model)

        with ExitStack() as held:
            self._admit(1, held)
            return await self._in_thread(run)

    @property
    def _share(self) -> _Share:
        return self._shares[acting().name]

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await anyio.to_thread.run_sync(work, limiter=self._share.threads)

    def _admit(self, replies: int, held: ExitStack) -> int:
        """How many of them may wait or run at once. One request never fills the queue, as clients may share a key."""
        share, most, hint = self._share, self._limits.waiting_requests, limit_hint("waiting_requests")
        if replies > most:
            raise TooLargeError(f"This asks for {replies:,} replies, and the most is {most:,}. Split it up. {hint}")
        places = min(replies, _MOST_AT_ONCE, max(1, most // 2))
        if share.waiting + places > most:
            raise BusyError(f"More than {most} of your replies would be waiting. Try again later. {hint}")

        def leave() -> None:
            share.waiting -= places

        share.waiting += places
        held.callback(leave)
        return places

    def _prepare(self, order: Order, held: ExitStack) -> tuple[Lease, list[Choice]]:
        # What can be refused without a model is refused before one is loaded for it.
        shared = self._shared
        Sampling.of({name: value for name, value in order.sampling.items() if value is not None})
        for name in names_in(order.body.mix()):
            shared.soft_prompts.get(name)
        with self._share.prompting:
            grammar = order.structure.check()
        held.enter_context(lease := shared.selection.lease(order.body.model))
        with self._share.prompting:
            return lease, self._choices(order, lease.model, grammar)

    def _choices(self, order: Order, model: Model, grammar: str) -> list[Choice]:
        shared, sampling = self._shared, model.sampling(**order.sampling)
        rows = shared.prompter.prompt_embeds(model, order.body.mix())
        base = replace(order.base, sampling=sampling, prompt_embeds=rows, group=uuid.uuid4().hex)
        if isinstance(order.prompts, ChatOrder):
            chat = replace(order.prompts, structure=order.structure)
            return [Choice(shared.new_run(model, is_chat=True).chat(chat, base))]
        base, choices = replace(base, grammar=Grammar(grammar) if grammar else None), []
        for prompt in order.prompts:
            run = shared.new_run(model, is_chat=False).text(prompt, base)
            model.check(run.prompt.request)  # at once, so that the prompts after a bad one are not read
            choices.append(Choice(run, prompt if isinstance(prompt, str) else None))
        return choices

    def _check(self, order: Order, model: Model, choices: list[Choice]) -> list[str]:
        """Returns any warnings."""
        requests = [choice.run.prompt.request for choice in choices]
        for request in requests:
            model.check(request)
        echoed = sum(len(request.tokens) * (request.logprobs or 0) for request in requests if request.echo)
        if echoed * order.copies > self._limits.reply_logprobs:
            raise too_many_logprobs(self._limits)
        return self._shared.prompter.warnings(model, order.body.mix())


def _copies(choice: Choice, count: int) -> Iterator[Choice]:
    seed = choice.run.prompt.request.sampling.seed
    for number in range(count):
        yield Choice(choice.run.with_seed(None if seed is None else seed + number), choice.prompt_text)
