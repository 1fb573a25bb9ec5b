"""From what any protocol asks for to replies in progress."""

import hashlib
import logging
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TypeVar
from urllib.parse import quote

import anyio
from starlette.responses import Response

from loadstone import __version__
from loadstone.api.bodies import GenerationBody
from loadstone.api.generation import Admission, GenerationResponse, too_many_logprobs
from loadstone.api.wire import Choice, Wire
from loadstone.engine.disk.folders import API
from loadstone.errors import BusyError, TooLargeError
from loadstone.generation.prompts import Prompt
from loadstone.generation.request import GenerationRequest
from loadstone.generation.steering import check_request
from loadstone.models.model import Model
from loadstone.models.residency import Lease
from loadstone.people import acting
from loadstone.settings import limit_hint
from loadstone.shared import SharedState
from loadstone.softprompts.mixing import Mix, names_in

log = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_AT_ONCE = 32  # of one request's replies. That fills a batch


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

    async def respond(self, body: GenerationBody, wire: Wire, copies: int = 1) -> Response:
        """Each of the body's requests is answered `copies` times."""
        requests = await self._in_thread(body.requests)
        headers, wanted = {}, body.wanted_context()
        if unknown := body.unknown_fields():
            headers["X-Loadstone-Ignored"] = ",".join(quote(name[:64]) for name in unknown[:64])
            log.warning("A request had fields that mean nothing here: %s", headers["X-Loadstone-Ignored"])
        with ExitStack() as held:
            at_once = self._admit(copies * len(requests), held)
            lease, choices = await self._in_thread(partial(self._prepare, body.model, requests, held, wanted))
            warnings = await self._in_thread(partial(self._check, lease.model, choices, copies, requests[0].mix))
            if (length := lease.model.runtime.context_length) < (wanted or 0):
                warnings.append(f"The context is {length:,} tokens, not {wanted:,}.")
            if (stay := body.wanted_stay()) is not None:
                self._shared.selection.keep_alive(lease.model, stay)
            wire.model, wire.fingerprint = lease.model.name, _fingerprint(lease.model)
            wire.choices = [one for choice in choices for one in _copies(choice, copies)]
            admission = Admission(lease, at_once, held.pop_all().close)
            return GenerationResponse(wire, bool(body.stream), admission, self._limits, headers, warnings)

    async def count_tokens(self, body: GenerationBody) -> int:
        return (await self.prompt(body)).request.length

    async def prompt(self, body: GenerationBody) -> Prompt:
        requests = await self._in_thread(body.requests)
        with ExitStack() as held:
            self._admit(1, held)
            lease, (choice,) = await self._in_thread(partial(self._prepare, body.model, requests, held))
            if (request := choice.generation.prompt.request).length > lease.model.most_counted:
                lease.model.check(request)  # refuses a prompt that was not counted to its end
            return choice.generation.prompt

    async def with_model(self, name: str | None, work: Callable[[Model], T], context: int | None = None) -> T:
        def run() -> T:
            self._shared.selection.widen(name, context)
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

    def _prepare(
        self, name: str | None, requests: Sequence[GenerationRequest], held: ExitStack, context: int | None = None
    ) -> tuple[Lease, list[Choice]]:
        shared, group, choices = self._shared, uuid.uuid4().hex, []
        with self._share.prompting:
            check_request(requests[0])
        for soft_prompt in names_in(requests[0].mix):
            shared.soft_prompts.get(soft_prompt)
        shared.selection.widen(name, context)
        model = held.enter_context(lease := shared.selection.lease(name))
        embeds = shared.prompter.prompt_embeds(model, requests[0].mix)
        folder = shared.prefix_folders.folder(acting().name, API) if requests[0].may_be_stored else None
        for request in requests:
            with self._share.prompting:
                generation = shared.pipeline(
                    model, replace(request, soft_prompt=embeds, group=group, cache_folder=folder)
                )
            if requests[1:]:  # so that the prompts after a bad one are not read
                model.check(generation.prompt.request)
            is_text = request.messages is None and isinstance(request.text, str)
            choices.append(Choice(generation, str(request.text) if is_text else None))
        return lease, choices

    def _check(self, model: Model, choices: list[Choice], copies: int, mix: Mix) -> list[str]:
        """Returns any warnings."""
        requests = [choice.generation.prompt.request for choice in choices]
        model.check(requests[0])
        echoed = sum(len(request.tokens) * (request.logprobs or 0) for request in requests if request.echo)
        if echoed * copies > self._limits.reply_logprobs:
            raise too_many_logprobs(self._limits)
        return self._shared.prompter.warnings(model, mix)


def _fingerprint(model: Model) -> str:
    """It changes with whatever may change a seeded reply: the files, how they are run, and Loadstone's version."""
    plan = model.load_plan
    facts = __version__, plan.model_name, plan.fingerprint, plan.runtime, plan.summary, sorted(plan.options.items())
    return f"fp_{hashlib.sha256(ascii(facts).encode()).hexdigest()[:10]}"


def _copies(choice: Choice, count: int) -> Iterator[Choice]:
    seed = choice.generation.prompt.request.sampling.seed
    for number in range(count):
        yield Choice(choice.generation.with_seed(None if seed is None else seed + number), choice.prompt_text)
