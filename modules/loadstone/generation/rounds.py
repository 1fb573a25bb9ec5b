"""A reply is written in rounds, one for each prompt. A tool's result starts the next."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from loadstone.engine.events import Delta, End, Event, Failure, Waiting
from loadstone.extension.chain import Chain
from loadstone.generation.beginnings import in_common_tags
from loadstone.generation.dialects.dialect import CallFormat
from loadstone.generation.fitting import prompt_budget
from loadstone.generation.parser import ParsedDelta, PlainText, ReplyParser, split_reasoning
from loadstone.generation.prompts import Prompt, Prompter
from loadstone.generation.request import GenerationRequest
from loadstone.generation.tool_use import PictureReader, ToolUse, reply_turns
from loadstone.models.model import Model

ReplyEvent = Waiting | ParsedDelta | End | Failure
Listener = Callable[[ReplyEvent], None]

_MOST_CHARACTERS_A_TOKEN = 8
_SHORTEST_RESULT = 200  # characters
_SHORTENING = 0.8


class Rounds:
    """The reply so far, and the prompt from which the model writes on. One thread at a time changes them."""

    def __init__(
        self, prompter: Prompter, chain: Chain, model: Model, request: GenerationRequest, *,
        clients_tools: Collection[str], earlier: Sequence[ToolUse], picture: PictureReader | None,
    ) -> None:  # fmt: skip
        """`earlier` are the calls within the request's `beginning`."""
        self.model, self.request, self.clients_tools = model, request, clients_tools
        self._prompter, self._chain, self._picture = prompter, chain, picture
        self.tool_uses = tuple(earlier)
        start = earlier[-1].at if earlier else 0
        self.text = request.beginning[:start]  # as it was written, but for its tool calls
        begun, prefix = request.beginning[start:].lstrip() if earlier else request.beginning, ""
        if request.messages is not None:
            # A branch from a token has the model's own marks in it.
            begun = begun and in_common_tags(begun, prompter.chat_format(model))
            prefix = "" if request.continues else chain.reply_prefix()
        self._prepare(prefix, begun, None)

    def change_last_use(self, **changes: object) -> None:
        self.tool_uses = (*self.tool_uses[:-1], replace(self.tool_uses[-1], **changes))  # type: ignore[arg-type]

    def prepare_next(self, model: Model, spent_tokens: int) -> None:
        """Once the calls have their results. It may be another model, if this one was given back meanwhile."""
        request = self.request
        self.model = self._chain.model = model
        self.request = replace(
            request,
            sampling={**request.sampling, "seed": self.prompt.request.sampling.seed},
            max_tokens=request.max_tokens and request.max_tokens - spent_tokens,
            logprobs=request.logprobs if model.capabilities.logits else None,
            dropped_before=self.prompt.dropped,
        )
        self._prepare("", "", self.prompt.dialect.calls)

    def run(self, listener: Listener) -> Callable[[], None]:
        """Sends the prompt, and parses what comes of it. Returns the function that cancels it."""
        prompt, request = self.prompt, self.request
        parser: ReplyParser | PlainText = PlainText()
        if request.messages is not None:
            parser = ReplyParser(
                prompt.dialect, request.tools, controls=prompt.controls, is_strict=bool(self.clients_tools)
            )

        def listen(event: Event) -> None:
            if isinstance(event, Delta):
                new = ParsedDelta(answer=event.text, echo=True) if event.echo else self._take(parser.push(event.text))
                new.scores = event.scores
                listener(new)
                return
            # The engine holds back the string that stopped it, and that may be the end of a call.
            stop = event.stop_string if isinstance(event, End) and event.stop_string not in request.stop else None
            is_closing = stop and request.tools and stop.startswith(tag := prompt.dialect.calls.last_tag)
            if not isinstance(event, Waiting) and (rest := self._take(parser.finish(tag if is_closing else ""))):
                listener(rest)
            listener(event)

        parts = split_reasoning(given := parser.begin(self._given))
        self._take(ParsedDelta(parts.reasoning or "", parts.answer, text=given))
        return self.model.generate(prompt.request, listen)

    def _take(self, new: ParsedDelta) -> ParsedDelta:
        if not self.tool_uses:
            self.text += new.text
            return new
        # A reply has one block of reasoning, at its start, and each later round is a new paragraph.
        last = self.tool_uses[-1]
        if new.answer and len(self.text) == last.at and self.text[-1:].strip():
            new.answer = f"\n\n{new.answer.lstrip()}"
        if new.reasoning:
            self.change_last_use(reasoning=last.reasoning + new.reasoning)
        self.text += new.answer
        return new

    def _prepare(self, unshown: str, begun: str, form: CallFormat | None) -> None:
        self.prompt: Prompt = self._fitted(unshown + begun, form)
        self._given = self.prompt.beginning.tag + begun
        # What the reply holds before the model writes this round.
        self.beginning = self.text + ("\n\n" if self.text[-1:].strip() else "") + self._given

    def _fitted(self, beginning: str, form: CallFormat | None) -> Prompt:
        """Where leaving out old turns is not enough, the model is given only the start of the longest results."""
        budget = prompt_budget(self.model.runtime.context_length, self.request.max_tokens)
        prompt = self._build(beginning, form)
        longest = max((len(use.result[: use.seen]) for use in self.tool_uses), default=0)
        most, is_over = min(longest, _MOST_CHARACTERS_A_TOKEN * budget), prompt.request.length > budget
        while self.request.fit and is_over and most > _SHORTEST_RESULT:
            # It goes a step further than it must, or the answer and the next message would push the result out.
            is_over, most = prompt.request.length > budget, int(most * _SHORTENING)
            self.tool_uses = tuple(
                replace(use, seen=most) if len(use.result[: use.seen]) > most else use for use in self.tool_uses
            )
            prompt = self._build(beginning, form)
        return prompt

    def _build(self, beginning: str, form: CallFormat | None) -> Prompt:
        model, request = self.model, replace(self.request, beginning=beginning)
        if request.messages is not None and self.tool_uses:
            place = sum(message.role != "system" for message in request.messages)
            picture = self._picture if model.capabilities.pictures else None
            turns = reply_turns(self.text, self.tool_uses, place, picture, form)
            request = replace(request, messages=[*request.messages, *turns])
        prompt = self._prompter.prompt(model, request)
        if request.messages is not None and (text := self._chain.prompt(prompt.text)) != prompt.text:
            prompt = self._prompter.reworded(model, prompt, text, request.messages)
        return replace(prompt, request=replace(prompt.request, scripts=self._chain.scripts()))
