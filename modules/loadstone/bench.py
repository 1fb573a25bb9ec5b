"""Measures a loaded model, through the same requests as any reply."""

import queue
import random
import time
from dataclasses import dataclass, replace

from loadstone.engine.events import End, Event, Failure
from loadstone.engine.request import Request
from loadstone.engine.sampling import Sampling
from loadstone.errors import LoadstoneError
from loadstone.generation.prompts import Prompter
from loadstone.generation.request import GenerationRequest
from loadstone.models.model import Model
from loadstone.tasks import Task

_PASSAGE = (
    "The keeper climbed the tower every evening before dusk. She trimmed the wick, polished the great lens, and wrote "
    "the weather in a green book. Ships from the south passed close to the rocks, and their crews trusted her light. "
    "In winter the supply boat came once a month, with flour, oil, letters and news of the town across the bay."
)
_NEW_TURN, _SHORT_PROMPT = 16, 8  # tokens


@dataclass(frozen=True)
class Sizes:
    prompt_tokens: int
    reply_tokens: int
    streams: int


@dataclass(frozen=True)
class Round:
    prompt_tokens_per_second: float
    cold_seconds: float  # to the first token
    next_turn_seconds: float
    reply_tokens_per_second: float | None
    quoting_tokens_per_second: float | None
    streams_tokens_per_second: float


class Bench:
    def __init__(self, model: Model, prompter: Prompter, sizes: Sizes, task: Task) -> None:
        self._model, self._prompter, self._sizes, self._task = model, prompter, sizes, task
        self._random = random.Random()
        needed = max(sizes.prompt_tokens + _NEW_TURN + 1, _SHORT_PROMPT + sizes.reply_tokens)
        if needed > (context := model.runtime.context_length):
            raise LoadstoneError(
                f"That takes {needed:,} tokens, and the context of {model.name} holds {context:,}. "
                "Lower --prompt-tokens or --reply-tokens."
            )

    def round(self, title: str) -> Round:
        sizes = self._sizes

        def say(what: str) -> None:
            self._task.report(f"{title}: {what}")

        say("reading a prompt")
        words = self._words(sizes.prompt_tokens + _NEW_TURN)
        (cold,) = self._run(self._request(words, sizes.prompt_tokens, 1))
        (warm,) = self._run(self._request(words, sizes.prompt_tokens + _NEW_TURN, 1))
        say("writing a reply")
        (reply,) = self._run(replace(self._short(), speculation=False))
        say("quoting")
        quoting = self._request(f"{_PASSAGE}\n\nAgain:\n\n{_PASSAGE[:40]}".split(" "), None, sizes.reply_tokens)
        fits = quoting.length + sizes.reply_tokens <= self._model.runtime.context_length
        quoted = self._run(quoting)[0].tokens_per_second if fits else None
        say(f"{sizes.streams} replies at once")
        requests = [replace(self._short(), speculation=False) for _ in range(sizes.streams)]
        started = time.perf_counter()
        written = sum(end.reply_tokens for end in self._run(*requests))
        return Round(
            (cold.prompt_tokens - cold.cached_tokens) / cold.first_token_seconds,
            cold.first_token_seconds,
            warm.first_token_seconds,
            reply.tokens_per_second,
            quoted,
            written / (time.perf_counter() - started),
        )

    def speeds(self) -> tuple[float, float | None]:
        """Tokens a second, of a prompt and of a reply with no guessing ahead."""
        count = self._sizes.prompt_tokens
        (cold,) = self._run(self._request(self._words(count), count, 1))
        self._task.raise_if_cancelled()
        (reply,) = self._run(replace(self._short(), speculation=False))
        return (cold.prompt_tokens - cold.cached_tokens) / cold.first_token_seconds, reply.tokens_per_second

    def _words(self, count: int) -> list[str]:
        """In a new order each time, so that no cache knows them."""
        return self._random.choices(_PASSAGE.split(), k=count)

    def _short(self) -> Request:
        return self._request(self._words(_SHORT_PROMPT), _SHORT_PROMPT, self._sizes.reply_tokens)

    def _request(self, words: list[str], tokens: int | None, reply_tokens: int) -> Request:
        model, text = self._model, " ".join(words[:tokens])
        sampling = vars(Sampling(temperature=0))  # all of it, in the place of the model's own
        request = self._prompter.prompt(
            model, GenerationRequest(text=text, sampling=sampling, max_tokens=reply_tokens)
        ).request
        if not model.capabilities.tokenizer:  # it counts words, and the reply may end early
            return request
        ends = request.end_tokens | model.load_plan.end_tokens | model.tokenizer.end_tokens
        barred = tuple((token, -100.0) for token in ends if token < model.runtime.vocab_size)
        return replace(
            request.with_tokens(request.tokens[:tokens]), sampling=Sampling(temperature=0, logit_bias=barred)
        )

    def _run(self, *requests: Request) -> list[End]:
        outcomes: queue.SimpleQueue[End | Failure] = queue.SimpleQueue()

        def listen(event: Event) -> None:
            if isinstance(event, End | Failure):
                outcomes.put(event)

        for request in requests:
            self._model.generate(request, listen)
        ends = []
        for _ in requests:
            if isinstance(outcome := outcomes.get(), Failure):
                raise outcome.error
            ends.append(outcome)
        return ends
