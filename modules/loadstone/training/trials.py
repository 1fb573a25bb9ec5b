"""Tries a soft prompt on a running model, through the engine, so that it works on every runtime."""

import queue
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from loadstone.chat.context import chat_sampling
from loadstone.engine.events import Delta, End, Event, Failure
from loadstone.engine.request import Request
from loadstone.generation.prompts import Prompter
from loadstone.generation.request import GenerationRequest
from loadstone.message import Message
from loadstone.models.model import Model
from loadstone.softprompts.soft_prompt import FloatArray
from loadstone.tasks import Task
from loadstone.training.examples import Example
from loadstone.training.options import TrainingOptions
from loadstone.training.samples import SampleEncoder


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

    def reply(
        self,
        text: str,
        prompt_embeds: FloatArray | None,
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
            soft_prompt=prompt_embeds,
            sampling={**chat_sampling(model), "seed": seed},
            max_tokens=most_tokens,
        )
        request = self._prompter.prompt(model, asked).request

        def on_delta(delta: Delta) -> None:
            nonlocal written
            on_text(written := written + delta.text)

        end = self._run(request, on_delta)
        return written, end.reason == "stop"

    def losses(self, examples: Sequence[Example], prompt_embeds: FloatArray | None) -> Losses:
        model = self._model
        longest = model.runtime.context_length - (0 if prompt_embeds is None else len(prompt_embeds))
        encoder = SampleEncoder(self._prompter.sandbox, model.tokenizer, model.encode)
        samples, notes = encoder.samples(examples, min(longest, TrainingOptions.max_length))
        totals = [0.0, 0.0]
        for done, sample in enumerate(samples):
            self._task.report(f"Measuring the loss on {model.name}", done / len(samples))
            request = Request((sample.tokens,), max_tokens=0, logprobs=0, echo=True)
            prompted = request if prompt_embeds is None else replace(request, prompt=(prompt_embeds, sample.tokens))
            for index, one in enumerate((request, prompted)):
                deltas: list[Delta] = []
                self._run(one, deltas.append)
                totals[index] -= sum(deltas[0].scores[at].logprob or 0 for at in sample.scored)
        return Losses(totals[0], totals[1], sum(len(sample.scored) for sample in samples), tuple(notes))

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
