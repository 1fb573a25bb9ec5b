"""Asks a running model many short things at once, so that the engine batches them."""

import queue
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice

from loadstone.engine.events import Delta, End, Event, Failure
from loadstone.generation.prompts import Prompter
from loadstone.generation.request import GenerationRequest
from loadstone.models.model import Model
from loadstone.tasks import Task

_AT_ONCE = 16  # enough to fill a batch, and far from filling the queue that chats share


@dataclass(frozen=True)
class Answer:
    text: str
    end: End


@dataclass(frozen=True)
class Asker:
    model: Model
    prompter: Prompter
    task: Task

    def ask(
        self, requests: Iterable[GenerationRequest], on_done: Callable[[int], None] = lambda _: None
    ) -> list[Answer]:
        """In their order. `on_done` is told how many have ended."""
        events: queue.SimpleQueue[tuple[int, Event]] = queue.SimpleQueue()
        waiting, cancels = enumerate(requests), dict[int, Callable[[], None]]()
        texts, answers = dict[int, str](), dict[int, Answer]()

        def pass_on(index: int, event: Event) -> None:
            events.put((index, event))

        try:
            while True:
                # The first goes alone, so that the others find their shared start in the cache.
                for index, request in islice(waiting, (_AT_ONCE if answers else 1) - len(cancels)):
                    texts[index], prompt = "", self.prompter.prompt(self.model, request)
                    cancels[index] = self.model.generate(prompt.request, partial(pass_on, index))
                if not cancels:
                    return [answers[index] for index in range(len(answers))]
                index, event = self.task.receive(events)
                if isinstance(event, Failure):
                    raise event.error
                if isinstance(event, Delta):
                    texts[index] += event.text
                elif isinstance(event, End):
                    del cancels[index]
                    answers[index] = Answer(texts.pop(index).strip(), event)
                    on_done(len(answers))
        finally:
            for cancel in cancels.values():
                cancel()
