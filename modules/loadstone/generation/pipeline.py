"""The one way from a request to a reply: the hooks, the prompt, the engine, the parser and the tool loop."""

import copy
import json
import logging
import queue
import threading
from collections.abc import Callable, Sequence
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from loadstone.engine.events import Delta, End, Event, Failure, TokenScore, Waiting
from loadstone.errors import LoadstoneError, WorkerError
from loadstone.extension.host import Extensions
from loadstone.generation.beginnings import in_common_tags
from loadstone.generation.dialects.dialect import HERMES
from loadstone.generation.metrics import counting
from loadstone.generation.parser import CallPiece, ParsedDelta, Parts, PlainText, ReplyParser, split_reasoning
from loadstone.generation.prompts import Prompt, Prompter
from loadstone.generation.request import GenerationRequest
from loadstone.generation.tools import Function, Toolbox, correction, response_text
from loadstone.message import Message, Part, Reasoning, ToolCall, ToolResult
from loadstone.models.model import Model

log = logging.getLogger(__name__)

ReplyEvent = Waiting | ParsedDelta | End | Failure
Listener = Callable[[ReplyEvent], None]

MOST_TOOL_CALLS = 5
_CANCEL = object()


@dataclass(frozen=True)
class ToolUse:
    """A call of an extension's tool, as it is stored with the reply."""

    name: str  # empty if what the model wrote was no call
    arguments: str  # JSON, or else what it wrote
    result: str
    at: int  # how much of the reply's text came before it
    reasoning: str = ""  # what the model thought on reading the result


class Generation:
    """One reply. Making it runs the hooks up to the prompt, and it is then started once."""

    def __init__(self, prompter: Prompter, extensions: Extensions, model: Model, request: GenerationRequest) -> None:
        self.chain = extensions.chain(model, is_chat=request.messages is not None)
        self.typed: tuple[str, str] | None = None  # the new message as the model reads it, and as it is shown
        self.text = ""  # the reply so far, as it was written but for its tool calls
        self.shown: str | None = None  # the whole of it, as the output hooks have left it
        self.tool_uses: tuple[ToolUse, ...] = ()
        self._model, self._prompter = model, prompter
        request = self.chain.review(request)
        if request.messages is not None and request.beginning:  # a branch from a token has the model's own marks in it
            request = replace(request, beginning=in_common_tags(request.beginning, prompter.chat_format(model)))
        if request.thinking_budget is not None and not model.capabilities.logits:
            self.chain.notes.append("The thinking budget was not kept to, as the model is on another server.")
        self._clients_tools = {function.name for function in request.tools.functions} if request.tools else set()
        self._request = self._hooked_text(request) if request.messages is None else self._hooked_chat(request)
        prefix = "" if request.continues or request.messages is None else self.chain.reply_prefix()
        self.prompt = self._build(prefix + request.beginning)  # the last that was sent
        self.beginning = self.prompt.beginning.tag + request.beginning  # what the reply holds before the model writes

    def with_seed(self, seed: int | None) -> Self:
        twin, sent = copy.copy(self), self.prompt.request
        twin.prompt = replace(self.prompt, request=replace(sent, sampling=replace(sent.sampling, seed=seed)))
        return twin

    def start(self, listener: Listener, *, hold: bool) -> Callable[[], None]:
        """As `Model.generate`. With `hold`, text that an output hook may change waits until it has."""
        self._model.check(self.prompt.request)
        chain, listener = self.chain, counting(listener, self._model.name)
        if not (chain.changes_output or chain.tools or self.prompt.request.scripts):
            return self._run_model(listener, self.beginning)  # no extension has work to do, so no thread is needed
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        _on_a_thread(partial(self._drive, listener, hold and chain.changes_output))
        return partial(self._inbox.put, _CANCEL)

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
        return replace(request, messages=self.chain.messages(messages), tools=self._all_tools(request))

    def _all_tools(self, request: GenerationRequest) -> Toolbox | None:
        """The client's, and the extensions' that have other names."""
        chain, clients = self.chain, request.tools
        if chain.tools and (request.schema is not None or request.gbnf or (clients and clients.forced)):
            chain.notes.append("The extensions' tools were not offered, as the request says what the reply must be.")
            chain.tools = {}
        chain.tools = {name: tool for name, tool in chain.tools.items() if name not in self._clients_tools}
        if not (own := tuple(Function(**tool.description) for tool in chain.tools.values())):
            return clients
        return replace(clients, functions=clients.functions + own) if clients else Toolbox(own, parallel=False)

    def _build(self, beginning: str) -> Prompt:
        model, request = self._model, self._request
        prompt = self._prompter.prompt(model, replace(request, beginning=beginning))
        if request.messages is not None and (text := self.chain.prompt(prompt.text)) != prompt.text:
            prompt = self._prompter.reworded(model, prompt, text, request.messages)
        return replace(prompt, request=replace(prompt.request, scripts=self.chain.scripts()))

    def _run_model(self, listener: Listener, given: str) -> Callable[[], None]:
        """Sends the prompt, and parses what comes of it. `given` is what the prompt has of the reply."""
        is_first = not self.tool_uses
        prompt, request = self.prompt, self._request
        parser: ReplyParser | PlainText = PlainText()
        if request.messages is not None:
            parser = ReplyParser(
                prompt.dialect, request.tools, controls=prompt.controls, is_strict=bool(self._clients_tools)
            )

        def take(new: ParsedDelta) -> ParsedDelta:
            if is_first:
                self.text += new.text
                return new
            # A reply has one block of reasoning, at its start, and each later round is a new paragraph.
            last = self.tool_uses[-1]
            if new.answer and len(self.text) == last.at and self.text[-1:].strip():
                new.answer = f"\n\n{new.answer.lstrip()}"
            self.tool_uses = (*self.tool_uses[:-1], replace(last, reasoning=last.reasoning + new.reasoning))
            self.text += new.answer
            return new

        def listen(event: Event) -> None:
            if isinstance(event, Delta):
                new = ParsedDelta(answer=event.text, echo=True) if event.echo else take(parser.push(event.text))
                new.scores = event.scores
                listener(new)
                return
            # The engine holds back the string that stopped it, and that may be the end of a call.
            stop = event.stop_string if isinstance(event, End) and event.stop_string not in request.stop else None
            is_closing = stop and request.tools and stop.startswith(tag := prompt.dialect.calls.last_tag)
            if not isinstance(event, Waiting) and (rest := take(parser.finish(tag if is_closing else ""))):
                listener(rest)
            listener(event)

        take(ParsedDelta(text=parser.begin(given)))
        return self._model.generate(self.prompt.request, listen)

    def _drive(self, listener: Listener, hold: bool) -> None:
        scores, calls = list[TokenScore](), list[ToolCall]()

        def pass_on(event: ReplyEvent) -> None:
            if hold and isinstance(event, ParsedDelta) and not event.echo:
                scores.extend(event.scores)
                calls.extend(event.calls)
            else:
                listener(event)

        ending: End | Failure
        try:
            ending = self._tool_loop(pass_on)
            if self.chain.changes_output:
                self.shown = self._unless_cancelled(partial(self.chain.output, self.text))
        except LoadstoneError as error:
            ending = Failure(error)
        except Exception as error:
            log.exception("A reply failed.")
            ending = Failure(WorkerError(f"{type(error).__name__}: {error}"))
        if hold and isinstance(ending, End):
            text = self.text if self.shown is None else self.shown
            parts = Parts(None, text) if self._request.messages is None else split_reasoning(text)
            answer, pieces = parts.answer.removeprefix(self._request.beginning), [*map(CallPiece.whole, calls)]
            listener(ParsedDelta(parts.reasoning or "", answer, calls, pieces, text, scores))
        listener(ending)

    def _tool_loop(self, listener: Listener) -> End:
        """Until the model ends its turn with no call of an extension's tool. A client's calls go to the client."""
        total: End | None = None
        given = self.beginning
        while True:
            end, found = self._round(listener, given)
            total = end if total is None else _joined(total, end)
            own = [call for call in found.calls if call.name not in self._clients_tools]
            if not own:
                return total
            if len(own) < len(found.calls):  # the client would not send their results back
                self.chain.notes.append("The extensions' tools were not run, as the reply also calls the client's.")
                return total
            most = self._request.max_tokens
            if is_spent := len(self.tool_uses) + len(own) > MOST_TOOL_CALLS:
                self.chain.notes.append(f"A reply may call {MOST_TOOL_CALLS} tools, so the last call was not made.")
            if is_spent or end.reason != "stop" or end.reply_tokens == most:
                form = HERMES if self.prompt.controls else self.prompt.dialect.calls  # control marks are never shown
                unmade = "".join(map(form.spelt, own))
                self.text += unmade
                listener(ParsedDelta(answer=unmade))
                return total
            if (results := self._unless_cancelled(partial(self._run_tools, own))) is None:
                return replace(total, reason="cancelled")
            for call, result in zip(own, results, strict=True):
                arguments = json.dumps(call.arguments, ensure_ascii=False) if call.name else call.arguments["written"]
                self.tool_uses += (ToolUse(call.name, arguments, result, len(self.text)),)
            said = found.answer if given == self.prompt.beginning.tag else self._request.beginning + found.answer
            self._request = replace(
                self._request,
                messages=[*(self._request.messages or ()), *self._tool_turns(found.reasoning, said, own, results)],
                sampling={**self._request.sampling, "seed": self.prompt.request.sampling.seed},
                max_tokens=most and most - end.reply_tokens,
                dropped_before=self.prompt.dropped,
            )
            self.prompt = self._build("")
            given = self.prompt.beginning.tag

    def _round(self, listener: Listener, given: str) -> tuple[End, ParsedDelta]:
        """How it ended, and all that the model wrote. The listener is shown only the client's calls."""
        found, was_cancelled = ParsedDelta(), False

        def listen(event: ReplyEvent) -> None:
            if isinstance(event, End | Failure):
                self._inbox.put(event)
                return
            if isinstance(event, ParsedDelta):
                found.add(event)
                calls = [call for call in event.calls if call.name in self._clients_tools]
                event = replace(
                    event, calls=calls, pieces=[one for one in event.pieces if one.name in self._clients_tools]
                )
            listener(event)

        cancel = self._run_model(listen, given)
        while (ending := self._inbox.get()) is _CANCEL:
            was_cancelled = True
            cancel()
        if isinstance(ending, Failure):
            raise ending.error
        self.chain.scripts_failed(ending.failed_scripts)
        return replace(ending, reason="cancelled") if was_cancelled and found.calls else ending, found

    def _run_tools(self, calls: Sequence[ToolCall]) -> list[str]:
        return [self.chain.run_tool(call) if call.name else correction(self.prompt.dialect.calls) for call in calls]

    def _tool_turns(self, thought: str, said: str, calls: Sequence[ToolCall], results: Sequence[str]) -> list[Message]:
        if not calls[0].name:  # no template can show what was no call, so it goes back as it was written
            written = self.prompt.dialect.calls.spelt(calls[0])
            return [Message("assistant", said + written), Message("user", response_text(results[0]))]
        answers = [ToolResult(call.id, result) for call, result in zip(calls, results, strict=True)]
        parts: Sequence[Part] = [Reasoning(thought), *calls] if thought else calls
        return [Message("assistant", said, parts), *(Message("user", parts=[answer]) for answer in answers)]

    def _unless_cancelled(self, work: Callable[[], Any]) -> Any:
        """An extension's code cannot be stopped, but it need not be waited for."""
        inbox, done = self._inbox, object()
        _on_a_thread(lambda: inbox.put((done, work())))
        while (outcome := inbox.get()) is not _CANCEL:
            if outcome[0] is done:
                return outcome[1]
        return None


Pipeline = Callable[[Model, GenerationRequest], Generation]  # `Generation`, with its prompter and extensions


def _on_a_thread(work: Callable[[], object]) -> None:
    """For the person who is acting now."""
    threading.Thread(target=copy_context().run, args=[work], daemon=True).start()


def _joined(first: End, second: End) -> End:
    return replace(
        first,
        reason=second.reason,
        prompt_tokens=second.prompt_tokens,
        reply_tokens=first.reply_tokens + second.reply_tokens,
        reply_seconds=first.reply_seconds + second.reply_seconds,
    )
