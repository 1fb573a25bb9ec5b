"""Tries a soft prompt on a running model, through the engine, so that it works on every runtime."""

import queue
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from loadstone.chat.context import chat_sampling
from loadstone.engine.events import Delta, End, Event, Failure
from loadstone.engine.request import Request
from loadstone.generation.prompts import Prompter
from loadstone.generation.request import GenerationRequest
from loadstone.generation.templates import as_plain_text
from loadstone.message import Message
from loadstone.models.model import Model
from loadstone.softprompts.mixing import Mix
from loadstone.softprompts.soft_prompt import FloatArray
from loadstone.tasks import Task
from loadstone.training.examples import Example
from loadstone.training.options import TrainingOptions
from loadstone.training.samples import Sample, SampleEncoder

SoftPrompts = Mix | FloatArray  # names in the library, or the vectors themselves


@dataclass(frozen=True)
class Losses:
    """The loss without a soft prompt and with it, summed over the same tokens, in nats."""

    without: float
    with_prompt: float
    tokens: int
    notes: tuple[str, ...]

    @property
    def gain(self) -> float:
        return self.without - self.with_prompt


class Trials:
    def __init__(self, model: Model, prompter: Prompter, task: Task) -> None:
        self._model, self._prompter, self._task = model, prompter, task
        self.context_length = model.runtime.context_length

    @cached_property
    def _encoder(self) -> SampleEncoder:
        return SampleEncoder(self._prompter.sandbox, self._model.tokenizer, self._model.encode)

    def reply(
        self,
        text: str,
        soft_prompt: SoftPrompts,
        seed: int,
        most_tokens: int,
        *,
        chat: bool = True,
        on_text: Callable[[str], None] = lambda _: None,
    ) -> tuple[str, bool]:
        """A new chat's reply to `text`, or with `chat` off its completion, and whether the model ended it."""
        model, written = self._model, ""
        asked = GenerationRequest(
            messages=[Message("user", text)] if chat else None,
            text=text,
            soft_prompt=soft_prompt,
            sampling={**chat_sampling(model), "seed": seed},
            max_tokens=most_tokens,
        )
        request = self._prompter.prompt(model, asked).request

        def on_delta(delta: Delta) -> None:
            nonlocal written
            on_text(written := written + delta.text)

        end = self._run(request, on_delta)
        return written, end.reason == "stop"

    def slots(self, soft_prompt: SoftPrompts) -> int:
        """How much of the context it takes. Raises if the model cannot take it."""
        return self._request((0,), soft_prompt).length - 1

    def samples(self, example: Example, system_prompt: str = "") -> list[Sample]:
        """Whole, however long. The same tokens are scored with a system prompt as without."""
        if system_prompt and not example.text:
            example = _instructed(example, system_prompt)
        samples = self._whole(example)
        if system_prompt and example.text:  # plain text has no template, so it simply comes first
            tokenizer = self._model.tokenizer
            start = self._model.encode(as_plain_text(tokenizer, f"{system_prompt}\n\n"))
            return [_behind(start, sample, tokenizer.automatic_bos) for sample in samples]
        return samples

    def losses(self, examples: Sequence[Example], soft_prompt: SoftPrompts) -> Losses:
        longest = min(self.context_length - self.slots(soft_prompt), TrainingOptions.max_length)
        samples, notes = self._encoder.samples(examples, longest)
        without, with_prompt = (
            sum(self.summed_losses([[sample] for sample in samples], own, f"Measuring the loss {how} it"))
            for how, own in (("without", ()), ("with", soft_prompt))
        )
        return Losses(without, with_prompt, sum(len(sample.scored) for sample in samples), tuple(notes))

    def summed_losses(self, groups: Sequence[Sequence[Sample]], soft_prompt: SoftPrompts, doing: str) -> list[float]:
        """The loss of each group of samples, in nats."""
        losses = []
        for done, samples in enumerate(groups):
            self._task.report(doing, done / len(groups))
            losses.append(sum(self._loss(sample, soft_prompt) for sample in samples))
        return losses

    def _whole(self, example: Example) -> list[Sample]:
        if example.text and len(self._model.encode(as_plain_text(self._model.tokenizer, example.text))) < 2:
            return []  # a first token has no score
        return self._encoder.samples([example], sys.maxsize)[0]

    def _loss(self, sample: Sample, soft_prompt: SoftPrompts) -> float:
        deltas: list[Delta] = []
        self._run(replace(self._request(sample.tokens, soft_prompt), scored_from=sample.scored[0]), deltas.append)
        return -sum(deltas[0].scores[at].logprob or 0 for at in sample.scored)

    def _request(self, tokens: Sequence[int], soft_prompt: SoftPrompts) -> Request:
        asked = GenerationRequest(text=tokens, soft_prompt=soft_prompt, max_tokens=0, logprobs=0, echo=True)
        return self._prompter.prompt(self._model, asked).request

    def _run(self, request: Request, on_delta: Callable[[Delta], None]) -> End:
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        cancel = self._model.generate(request, events.put)
        try:
            while not isinstance(event := self._task.receive(events), End):
                if isinstance(event, Failure):
                    raise event.error
                if isinstance(event, Delta):
                    on_delta(event)
            return event
        finally:
            cancel()


def _instructed(example: Example, system_prompt: str) -> Example:
    first, *rest = example.turns
    if first.role == "system":
        return replace(example, turns=(Message("system", f"{system_prompt}\n\n{first.content}"), *rest))
    turns = (Message("system", system_prompt), *example.turns)
    return replace(example, turns=turns, unlearnt=tuple(index + 1 for index in example.unlearnt))


def _behind(start: tuple[int, ...], sample: Sample, bos: int | None) -> Sample:
    tokens = start + sample.tokens[1:] if sample.tokens[0] == bos else start + sample.tokens
    return Sample(tokens, tuple(at + len(tokens) - len(sample.tokens) for at in sample.scored))
