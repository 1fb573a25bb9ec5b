"""The one way from a chat or a text to a reply, through the extensions' hooks. The UI and the API both take it."""

import copy
import logging
import queue
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from loadstone.engine.events import Delta, End, Event, Failure, TokenScore, Waiting
from loadstone.engine.request import Request
from loadstone.engine.text_stream import TextStream
from loadstone.errors import LoadstoneError, WorkerError
from loadstone.extension import Message
from loadstone.extension.chain import Chain
from loadstone.extension.classic import Ask
from loadstone.extension.tools import CALL, END_OF_CALL, ToolCall, instructions, run_call
from loadstone.generation.fitting import fit_chat, prompt_budget
from loadstone.generation.metrics import counting
from loadstone.generation.prompts import Prompt, Prompter, can_count
from loadstone.generation.structured import Structure, Structured, structured_prompt
from loadstone.generation.templates import ToolTurn, Turn
from loadstone.models.model import Model

log = logging.getLogger(__name__)

Listener = Callable[[Event], None]
MOST_TOOL_CALLS = 5
_CANCEL = object()


@dataclass(frozen=True)
class ChatOrder:
    turns: Sequence[Turn]
    is_new: bool = True  # the last turn has not been through the input hooks
    typed: str | None = None  # the end of the last turn that is the user's own words. None: all of it
    beginning: str = ""
    continues: bool = False
    thinking: bool | None = None
    dropped_before: int | None = None  # None: a chat that is too long is refused, not fitted
    reminder: str = ""
    user: str = "You"
    speaker: str = "Assistant"
    structure: Structure | None = None  # for the API, whose client runs its own tools


class Run:
    """Prepared by `chat` or `text`, and then started once."""

    prompt: Prompt  # the last that was sent

    def __init__(self, model: Model, prompter: Prompter, chain: Chain) -> None:
        self.chain, self._model, self._prompter = chain, model, prompter
        self.dropped = 0  # the oldest messages, or a text's first tokens, that did not fit
        self.typed: tuple[str, str] | None = None  # the new message as the model reads it, and as it is shown
        self.beginning = ""  # what the reply holds before the model has written anything
        self.calls: tuple[ToolCall, ...] = ()
        self.shown: str | None = None  # the whole reply, as the output hooks have left it
        self.structured: Structured | None = None
        self._order, self._turns = ChatOrder(()), list[Turn]()

    def chat(self, order: ChatOrder, base: Request) -> Self:
        chain, messages = self.chain, [Message(turn.role, turn.content) for turn in order.turns]
        last = [messages.pop()] if messages and messages[-1].role == "user" else []
        ask = chain.review(Ask(base, messages, order.user, order.speaker))
        if last and order.is_new and not isinstance(order.turns[-1], ToolTurn):
            typed = last[0].content if order.typed is None else order.typed
            self.typed = chain.input(typed)
            last = [Message("user", last[0].content.removesuffix(typed) + self.typed[0])]
        if last and order.reminder:
            last = [Message("user", f"{last[0].content}\n\n{order.reminder}")]
        turns, base = _as_turns(chain.messages([*ask.earlier, *last]), order.turns), ask.base
        if chain.tools and order.structure and order.structure != Structure():
            chain.notes.append(
                "The extensions' tools were not offered, as the request has tools or a schema of its own."
            )
            chain.tools = {}
        if chain.tools:
            system = [turns.pop(0).content] if turns and turns[0].role == "system" else []
            turns.insert(
                0,
                Turn("system", "\n\n".join([*system, instructions([one.description for one in chain.tools.values()])])),
            )
            base = replace(base, stop=(*base.stop, END_OF_CALL))
        self._order, self._turns, self._base = order, turns, replace(base, scripts=chain.scripts())
        self._build(("" if order.continues else chain.reply_prefix()) + order.beginning)
        self.beginning = self.prompt.opening * (order.dropped_before is not None) + order.beginning
        return self

    def text(self, text: str | Sequence[int], base: Request, *, fit: bool = False) -> Self:
        chain, model = self.chain, self._model
        base = replace(chain.review(Ask(base)).base, scripts=chain.scripts())
        if isinstance(text, str):
            text = chain.prompt(chain.input(text)[0])
        else:
            chain.pass_over_text()
        budget = prompt_budget(model.runtime.context_length, base.max_tokens)
        if fit and isinstance(text, str) and can_count(model):
            request = self._end_of(text, base, budget)
        else:
            request = self._prompter.completion(model, text, base)
        self.prompt = Prompt(request, text if isinstance(text, str) else "")
        return self

    def with_seed(self, seed: int | None) -> Self:
        twin, request = copy.copy(self), self.prompt.request
        twin.prompt = replace(self.prompt, request=replace(request, sampling=replace(request.sampling, seed=seed)))
        return twin

    def start(self, listener: Listener, *, hold: bool) -> Callable[[], None]:
        """As `Model.generate`. With `hold`, text that an output hook may change waits until it has."""
        self._model.check(self.prompt.request)
        chain, listener = self.chain, counting(listener, self._model.name)
        if not (chain.changes_output or chain.tools or self.prompt.request.scripts):
            return self._model.generate(self.prompt.request, listener)
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        _on_a_thread(partial(self._drive, listener, hold and chain.changes_output))
        return partial(self._inbox.put, _CANCEL)

    def _end_of(self, text: str, base: Request, budget: int) -> Request:
        """As much of a text's end as fits. What lies far before that is not tokenized, and its count is estimated."""
        model = self._model
        end = text[-2 * model.most_counted :]
        while len(end) < len(text) and len(model.encode(end)) <= 2 * budget:
            end = text[-2 * len(end) :]
        request = self._prompter.completion(model, model.encode(end) if end else "", base)
        if not 0 < (excess := request.length - budget) < len(request.tokens) - 1:
            return request
        self.dropped = excess + len(request.tokens) * (len(text) - len(end)) // len(end)
        first = request.tokens[: request.tokens[0] == model.tokenizer.automatic_bos]
        return replace(request, tokens=first + request.tokens[len(first) + excess :])

    def _build(self, beginning: str) -> None:
        model, order = self._model, self._order
        build = partial(
            self._prompter.chat_prompt, model, base=self._base, beginning=beginning, thinking=order.thinking
        )
        if order.structure:
            arguments = self._turns, self._base, beginning, order.thinking, order.structure
            self.structured = structured_prompt(self._prompter, model, *arguments)
            prompt = self.structured.prompt
        elif order.dropped_before is None:
            prompt = build(self._turns)
        else:
            budget = prompt_budget(model.runtime.context_length, self._base.max_tokens)
            prompt, self.dropped = fit_chat(self._turns, build, budget, self.dropped or order.dropped_before)
        text = self.chain.prompt(prompt.text)
        self.prompt = prompt if text == prompt.text else self._prompter.reworded(model, prompt, text, self._turns)

    def _drive(self, listener: Listener, hold: bool) -> None:
        texts, scores = [self.beginning], list[TokenScore]()

        def pass_on(event: Event) -> None:
            if isinstance(event, Delta) and not event.echo:
                texts.append(event.text)
                scores.extend(event.scores * hold)
                if hold:
                    return
            listener(event)

        ending: End | Failure
        try:
            ending = self._rounds(pass_on)
            if self.chain.changes_output:
                self.shown = self._unless_cancelled(partial(self.chain.output, "".join(texts)))
        except LoadstoneError as error:
            ending = Failure(error)
        except Exception as error:
            log.exception("A reply failed.")
            ending = Failure(WorkerError(f"{type(error).__name__}: {error}"))
        if hold and isinstance(ending, End):
            listener(Delta("".join(texts) if self.shown is None else self.shown, tuple(scores)))
        listener(ending)

    def _rounds(self, listener: Listener) -> End:
        """Until the model ends its turn without calling a tool."""
        total: End | None = None
        while True:
            end, before, call = self._round(listener)
            total = end if total is None else _joined(total, end)
            if call is None:
                return total
            most = self._base.max_tokens
            if is_spent := len(self.calls) == MOST_TOOL_CALLS:
                self.chain.notes.append(f"A reply may call {MOST_TOOL_CALLS} tools, so the last call was not made.")
            if is_spent or end.reason != "stop" or end.reply_tokens == most:
                listener(Delta(CALL + call))
                return total
            if (made := self._unless_cancelled(partial(run_call, call, self.chain.tools, self.chain.notes))) is None:
                return replace(total, reason="cancelled")
            self.calls += (made,)
            self._turns = [
                *self._turns,
                Turn("assistant", before + CALL + call + END_OF_CALL),
                Turn("user", made.response),
            ]
            sampling = self.prompt.request.sampling
            self._base = replace(self._base, sampling=sampling, max_tokens=most and most - end.reply_tokens)
            self._build("")

    def _round(self, listener: Listener) -> tuple[End, str, str | None]:
        """How it ended, the text before any call, and the call, which the listener is not shown."""
        gate, written = TextStream([CALL] if self.chain.tools else []), list[str]()

        def listen(event: Event) -> None:
            if isinstance(event, End | Failure):
                self._inbox.put(event)
            elif isinstance(event, Waiting) or event.echo:
                listener(event)
            else:
                written.append(event.text)
                if not gate.stopped:
                    listener(replace(event, text=gate.push(event.text.encode(errors="replace")).text))

        cancel = self._model.generate(self.prompt.request, listen)
        was_cancelled = False
        while (ending := self._inbox.get()) is _CANCEL:
            was_cancelled = True
            cancel()
        if held := gate.finish().text:
            listener(Delta(held))
        if isinstance(ending, Failure):
            raise ending.error
        self.chain.scripts_failed(ending.failed_scripts)
        before, _, call = "".join(written).partition(CALL)
        if gate.stopped and was_cancelled:
            ending = replace(ending, reason="cancelled")
        return ending, before, call if gate.stopped else None

    def _unless_cancelled(self, work: Callable[[], Any]) -> Any:
        """An extension's code cannot be stopped, but it need not be waited for."""
        inbox, done = self._inbox, object()
        _on_a_thread(lambda: inbox.put((done, work())))
        while (outcome := inbox.get()) is not _CANCEL:
            if outcome[0] is done:
                return outcome[1]
        return None


def _on_a_thread(work: Callable[[], object]) -> None:
    """For the person who is acting now."""
    threading.Thread(target=copy_context().run, args=[work], daemon=True).start()


def _as_turns(messages: Sequence[Message], given: Sequence[Turn]) -> list[Turn]:
    """Hooks see only text. A call or a result whose text they have left alone gets the rest back."""
    if not any(isinstance(turn, ToolTurn) for turn in given):
        return [Turn(one.role, one.content) for one in messages]
    known = defaultdict[tuple[str, str], deque[Turn]](deque)
    for turn in given:
        known[turn.role, turn.content].append(turn)
    return [
        same.popleft() if (same := known[one.role, one.content]) else Turn(one.role, one.content) for one in messages
    ]


def _joined(first: End, second: End) -> End:
    return replace(
        first,
        reason=second.reason,
        prompt_tokens=second.prompt_tokens,
        reply_tokens=first.reply_tokens + second.reply_tokens,
        reply_seconds=first.reply_seconds + second.reply_seconds,
    )
