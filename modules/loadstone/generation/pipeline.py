"""The one way from a request to a reply: the extensions' hooks, around the rounds in which the model writes."""

import copy
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Protocol, Self

from loadstone.engine.events import End, Failure, TokenScore
from loadstone.errors import LoadstoneError, WorkerError
from loadstone.extension.chain import Chain
from loadstone.extension.host import Extensions
from loadstone.generation.hosted_tools import HostedTool, ToolHost, extension_tools, named_for_model
from loadstone.generation.metrics import counting
from loadstone.generation.parser import CallPiece, ParsedDelta, Parts, split_reasoning
from loadstone.generation.prompts import Prompt, Prompter
from loadstone.generation.request import GenerationRequest
from loadstone.generation.rounds import Listener, Rounds
from loadstone.generation.rounds import ReplyEvent as ReplyEvent
from loadstone.generation.stopping import Stop, Stopped, on_a_thread
from loadstone.generation.tool_loop import ToolLoop
from loadstone.generation.tool_use import ToolUse
from loadstone.generation.tools import Toolbox
from loadstone.message import ToolCall
from loadstone.models.model import Model

log = logging.getLogger(__name__)


class Generation:
    """One reply. Making it runs the hooks up to the prompt, and it is then started once."""

    def __init__(
        self, prompter: Prompter, extensions: Extensions, model: Model, request: GenerationRequest,
        host: ToolHost | None = None,
    ) -> None:  # fmt: skip
        self.chain = extensions.chain(model, is_chat=request.messages is not None)
        self.typed: tuple[str, str] | None = None  # the new message as the model reads it, and as it is shown
        self.shown: str | None = None  # the whole reply, as the output hooks have left it
        self._host, self._tools = host, dict[str, HostedTool]()
        request = self.chain.review(request)
        if request.thinking_budget is not None and not model.capabilities.logits:
            self.chain.notes.append("The thinking budget was not kept to, as the model is on another server.")
        clients = {function.name for function in request.tools.functions} if request.tools else set()
        request = self._hooked_text(request) if request.messages is None else self._hooked_chat(request)
        earlier, picture = (host.earlier, host.picture) if host else ((), None)
        self._rounds = Rounds(
            prompter, self.chain, model, request, clients_tools=clients, earlier=earlier, picture=picture
        )

    @property
    def text(self) -> str:
        """The reply so far, as it was written but for its tool calls."""
        return self._rounds.text

    @property
    def tool_uses(self) -> tuple[ToolUse, ...]:
        return self._rounds.tool_uses

    @property
    def prompt(self) -> Prompt:
        """That of the last round."""
        return self._rounds.prompt

    @property
    def beginning(self) -> str:
        """What the reply held before the model wrote its last round."""
        return self._rounds.beginning

    def with_seed(self, seed: int | None) -> Self:
        twin, sent = copy.copy(self), self.prompt.request
        twin._rounds = copy.copy(self._rounds)
        twin._rounds.prompt = replace(self.prompt, request=replace(sent, sampling=replace(sent.sampling, seed=seed)))
        return twin

    def start(self, listener: Listener, *, hold: bool) -> Callable[[], None]:
        """As `Model.generate`. With `hold`, text that an output hook may change waits until it has."""
        model = self._rounds.model
        model.check(self.prompt.request)
        chain, listener, stop = self.chain, counting(listener, model.name), Stop()
        if not (chain.changes_output or self._tools or self.prompt.request.scripts):
            return self._rounds.run(listener)  # there is no work beside the model's, so no thread is needed
        on_a_thread(partial(self._drive, listener, stop, hold and chain.changes_output))
        return stop.set

    def _hooked_text(self, request: GenerationRequest) -> GenerationRequest:
        if isinstance(request.text, str):
            return replace(request, text=self.chain.prompt(self.chain.input(request.text)[0]))
        self.chain.pass_over_text()
        return request

    def _hooked_chat(self, request: GenerationRequest) -> GenerationRequest:
        messages = list(request.messages or ())
        if messages and (last := messages[-1]).role == "user" and not last.result:
            content = last.content
            if request.is_new:
                typed = content if request.typed is None else request.typed
                self.typed = self.chain.input(typed)
                content = content.removesuffix(typed) + self.typed[0]
            messages[-1] = last.with_content(f"{content}\n\n{request.reminder}" if request.reminder else content)
        hooked = self.chain.messages(messages)
        offered = self._host.tools.offered if self._host and self._host.tools else ()
        tools, self._tools = all_tools(self.chain, request, offered)
        return replace(request, messages=hooked, tools=tools)

    def _drive(self, listener: Listener, stop: Stop, hold: bool) -> None:
        scores, calls = list[TokenScore](), list[ToolCall]()

        def pass_on(event: ReplyEvent) -> None:
            if hold and isinstance(event, ParsedDelta) and not event.echo:
                scores.extend(event.scores)
                calls.extend(event.calls)
            else:
                listener(event)

        ending: End | Failure
        try:
            ending = ToolLoop(self._rounds, self.chain, self._tools, self._host, stop).run(pass_on)
            if self.chain.changes_output:
                if ending.reason == "cancelled":  # what was written goes through the hooks, unless a second stop comes
                    stop.clear()
                with suppress(Stopped):
                    self.shown = stop.result(on_a_thread(partial(self.chain.output, self.text)))
        except LoadstoneError as error:
            ending = Failure(error)
        except Exception as error:
            log.exception("A reply failed.")
            ending = Failure(WorkerError(f"{type(error).__name__}: {error}"))
        if hold and isinstance(ending, End):
            text, request = self.text if self.shown is None else self.shown, self._rounds.request
            parts = Parts(None, text) if request.messages is None else split_reasoning(text)
            given, pieces = split_reasoning(request.beginning), [*map(CallPiece.whole, calls)]
            reasoning = (parts.reasoning or "").removeprefix(given.reasoning or "")
            listener(ParsedDelta(reasoning, parts.answer.removeprefix(given.answer), calls, pieces, text, scores))
        listener(ending)


def all_tools(
    chain: Chain, request: GenerationRequest, servers: Sequence[HostedTool]
) -> tuple[Toolbox | None, dict[str, HostedTool]]:
    """The client's, the extensions' that have other names, and the servers'. Also those that are run here, by name."""
    tools, clients = extension_tools(chain), request.tools
    if tools and (request.schema is not None or request.gbnf or (clients and clients.forced)):
        chain.notes.append("The extensions' tools were not offered, as the request says what the reply must be.")
        tools = {}
    taken = {function.name for function in clients.functions} if clients else set()
    hosted = {name: tool for name, tool in tools.items() if name not in taken}
    hosted |= named_for_model(servers, {*taken, *tools})
    if not (own := tuple(replace(tool.function, name=name) for name, tool in hosted.items())):
        return clients, hosted
    return replace(clients, functions=clients.functions + own) if clients else Toolbox(own, parallel=False), hosted


class Pipeline(Protocol):
    """`Generation`, with its prompter and extensions."""

    def __call__(self, model: Model, request: GenerationRequest, host: ToolHost | None = None) -> Generation: ...
