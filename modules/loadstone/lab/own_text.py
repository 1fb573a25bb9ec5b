"""Has a model write the text that it is then calibrated or measured on."""

import queue
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

from loadstone.engine.events import Delta, End, Event, Failure
from loadstone.engine.request import Request
from loadstone.engine.sampling import Sampling
from loadstone.generation.prompts import Prompt, Prompter
from loadstone.generation.request import GenerationRequest
from loadstone.message import Message
from loadstone.models.model import Model
from loadstone.tasks import Task, with_time_left
from loadstone.training.data_files import bundled_questions

AT_ONCE, LONGEST_PASSAGE = 16, 256
_OPENINGS = (
    "The", "In", "A", "When", "It", "After", "One", "This", "Many", "She", "He", "We", "I", "They", "On", "There",
    "Although", "Scientists", "History", "Chapter", "Question:", "def", "import", "#", "1.", '"', "Dear", "According",
    "How", "For", "By", "Yesterday",
)  # fmt: skip


@dataclass
class _Passage:
    parts: list[str]
    outcome: "queue.SimpleQueue[End | Failure]" = field(default_factory=queue.SimpleQueue)

    def hear(self, event: Event) -> None:
        if isinstance(event, Delta):
            self.parts.append(event.text)
        elif isinstance(event, End | Failure):
            self.outcome.put(event)

    def finished(self, task: Task) -> str:
        if isinstance(outcome := task.receive(self.outcome), Failure):
            raise outcome.error
        return "".join(self.parts)


def write_passages(model: Model, prompter: Prompter, tokens: int, seed: int, task: Task) -> list[str]:
    """Passages that the model writes, until they add up to at least `tokens`."""
    report, passages, total = with_time_left(task.report, f"{model.name} is writing the text"), [], 0
    prompts = _prompts(model, prompter, random.Random(seed))
    while total < tokens:
        report("", total / tokens)
        wave = []
        for text, request in islice(prompts, min(AT_ONCE, 1 + (tokens - total) // (LONGEST_PASSAGE // 2))):
            wave.append(_Passage([text]))
            model.generate(request, wave[-1].hear)
        for passage in wave:
            passages.append(passage.finished(task))
            total += len(model.encode(passages[-1])) - 1  # only the first of them keeps its BOS
    return passages


def _prompts(model: Model, prompter: Prompter, draw: random.Random) -> Iterator[tuple[str, Request]]:
    """Endless prompts, each with the text that it opens with. For a chat model, every other one is a conversation."""
    questions = [example.turns[-1].content for example in bundled_questions().examples]
    most = min(LONGEST_PASSAGE, model.runtime.context_length // 2)

    def prompt_for(**asked: Any) -> Prompt:
        sampling = vars(Sampling(min_p=0.01, seed=draw.getrandbits(32)))  # all of it, in the place of the model's own
        return prompter.prompt(model, GenerationRequest(sampling=sampling, max_tokens=most, speculation=False, **asked))

    shuffled = (cycle(draw.sample(choices, len(choices))) for choices in (_OPENINGS, questions))
    for opening, question in zip(*shuffled, strict=True):
        yield opening, prompt_for(text=opening).request
        if model.tokenizer.chat_template:
            prompt = prompt_for(messages=[Message("user", question)])
            yield prompt.text, prompt.request
