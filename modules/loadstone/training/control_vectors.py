"""Makes a control vector from two opposed descriptions. It needs no gradient, so it works on llama.cpp too.

The model reads the same replies after "I am <one>." and after "I am <the other>.". A layer's direction is the mean
difference of its outputs over those replies. The whole is then scaled until it moves the model by a set amount.
"""

import queue
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np

from loadstone import __version__
from loadstone.engine.control_vector import ControlVector
from loadstone.engine.events import Delta, End, Event, Failure
from loadstone.engine.prefix_cache import shared_length
from loadstone.engine.request import Request
from loadstone.engine.runtime import FloatArray, Runtime, Span, Steerable
from loadstone.engine.sampler import log_total
from loadstone.engine.soft_input import Steered
from loadstone.engine.steering import Steering
from loadstone.errors import LoadstoneError
from loadstone.generation.prompts import Prompter
from loadstone.generation.request import GenerationRequest
from loadstone.jobs import Job
from loadstone.message import Message
from loadstone.models.local import LocalModel
from loadstone.models.manager import ModelManager
from loadstone.softprompts.library import SoftPromptLibrary
from loadstone.softprompts.soft_prompt import SoftPrompt
from loadstone.tasks import Task
from loadstone.training.data_files import bundled_questions

SAMPLE_QUESTION = "Describe a walk in the park."

_LONGEST_DESCRIPTION, _FEWEST_LAYERS = 300, 3
_QUESTIONS, _REPLY_TOKENS, _SAMPLE_TOKENS = 12, 16, 48
# The KL from the plain model at strengths 1 and -1, in nats a token. A manner is then clear, and the text still sound.
_DIVERGENCE, _CLOSE_ENOUGH = 0.5, 1.15
_CALIBRATING_TEXTS, _MOST_TRIES = 4, 5
_FIRST_SCALE, _LARGEST_SCALE = 0.2, 4.0


@dataclass(frozen=True)
class MadeVector:
    name: str
    replies: dict[int, str]  # to `SAMPLE_QUESTION`, by strength


class ControlVectorJob(Job[MadeVector]):
    """It is short and someone is watching it, so it does not queue behind a training run."""


class ControlVectorMaker:
    def __init__(self, models: ModelManager, library: SoftPromptLibrary, prompter: Prompter) -> None:
        self._models, self._library, self._prompter = models, library, prompter

    def make(self, name: str, model_name: str, toward: str, away_from: str, task: Task) -> MadeVector:
        name, sides = self._library.check_free(name), _checked(toward, away_from)
        context = self._models.context_beside(model_name, {}, task)
        self._models.free_unused(task)
        task.report(f"Starting {context.entry.name}")
        # A copy of its own, as reading its layers would empty the cache of one that is answering.
        with self._models.trial(self._models.planner.prepare(context), task) as started:
            model = cast(LocalModel, started)
            directions, texts = self._difference(model, sides, task)
            scale, divergence = _calibrated(model, directions, texts[:_CALIBRATING_TEXTS], task)
            directions *= scale
            task.report("Trying it")
            steered = [Steered(ControlVector(sign * directions)) if sign else None for sign in (-1, 0, 1)]
            samples = [self._request(model, SAMPLE_QUESTION, _SAMPLE_TOKENS, steered=one) for one in steered]
            replies = [text + ("" if ended else "…") for text, ended in _replies(model, samples, task)]
        provenance = {
            "made_by": f"Loadstone {__version__}",
            "date": time.strftime("%Y-%m-%d"),
            "method": "mean difference",
            "toward": sides[0],
            "away_from": sides[1],
            "divergence": round(divergence, 3),
        }
        about = f"Toward “{sides[0]}”, or below 0 toward “{sides[1]}”."
        made = SoftPrompt(name, directions, name, "", about, (model.name,), provenance, is_control_vector=True)
        return MadeVector(self._library.add(made), dict(zip((-1, 0, 1), replies, strict=True)))

    def _difference(self, model: LocalModel, sides: Sequence[str], task: Task) -> tuple[FloatArray, list[Request]]:
        """Also the plain questions with their replies."""
        layers, width = model.runtime.residual_shape or (0, 0)
        if layers < _FEWEST_LAYERS:
            raise LoadstoneError(
                f"A control vector needs {_FEWEST_LAYERS} layers or more, and this loader shows {layers} of "
                f"{model.name}. Choose another model or loader."
            )
        task.report("Writing replies to read")
        every = [example.turns[0].content for example in bundled_questions().examples]
        questions = every[:: len(every) // _QUESTIONS][:_QUESTIONS]
        replies = _replies(model, [self._request(model, one, _REPLY_TOKENS) for one in questions], task)
        total, plain = np.zeros((layers - 1, width), np.float32), []
        for done, (question, (reply, _)) in enumerate(zip(questions, replies, strict=True)):
            task.raise_if_cancelled()
            task.report("Reading them both ways", done / len(questions))
            pair = [self._request(model, question, 0, f"I am {side}. {reply}").tokens for side in sides]
            total += model.call_runtime(partial(_mean_difference, pair))
            plain.append(self._request(model, question, 0, reply))
        # The first layers deal in the words themselves, and the last in the very next token.
        middle, directions = slice(max(1, layers // 4), 3 * layers // 4), np.zeros_like(total)
        directions[middle.start - 1 : middle.stop - 1] = total[middle] / len(questions)
        if not (np.isfinite(directions).all() and directions.any()):
            raise LoadstoneError(
                f"{model.name} shows no usable difference between the two. Reword them, or, if it overflows in fp16, "
                "use bf16."
            )
        return directions, plain

    def _request(
        self, model: LocalModel, question: str, most_tokens: int, beginning: str = "", steered: Steered | None = None
    ) -> Request:
        asked = GenerationRequest(
            messages=[Message("user", question)],
            soft_prompt=steered,
            sampling={"temperature": 0, "repetition_penalty": 1.1},
            max_tokens=most_tokens,
            thinking=False,
            beginning=beginning,
        )
        model.check(request := self._prompter.prompt(model, asked).request)
        return request


def _checked(*descriptions: str) -> list[str]:
    sides = [" ".join(text.split()).rstrip(".") for text in descriptions]
    if not all(sides) or sides[0].casefold() == sides[1].casefold():
        raise LoadstoneError("Give two different descriptions, such as “cheerful” and “gloomy”.")
    if (length := max(map(len, sides))) > _LONGEST_DESCRIPTION:
        raise LoadstoneError(
            f"A description has {length:,} characters, and the most is {_LONGEST_DESCRIPTION}. A few words work best."
        )
    return sides


def _replies(model: LocalModel, requests: Sequence[Request], task: Task) -> list[tuple[str, bool]]:
    """Each text, and whether the model ended it. They are written at once."""
    queues, replies = [queue.SimpleQueue[Event]() for _ in requests], []
    for request, events in zip(requests, queues, strict=True):
        model.generate(request, events.put)
    for events in queues:
        text = ""
        while not isinstance(event := task.receive(events), End):
            if isinstance(event, Failure):
                raise event.error
            if isinstance(event, Delta):
                text += event.text
        replies.append((text.strip(), event.reason == "stop"))
    return replies


def _calibrated(model: LocalModel, directions: FloatArray, texts: Sequence[Request], task: Task) -> tuple[float, float]:
    """The scale, and the divergence that was measured at it."""
    wanted = _FIRST_SCALE
    for _ in range(_MOST_TRIES):
        task.raise_if_cancelled()
        task.report("Finding its strength")
        scale = wanted
        divergence = model.call_runtime(partial(_divergence, scale * directions, [one.tokens for one in texts]))
        ratio = _DIVERGENCE / max(divergence, 1e-9) if np.isfinite(divergence) else 0.1
        wanted = min(_LARGEST_SCALE, scale * min(4, ratio**0.5))  # a small KL grows with the square
        if 1 / _CLOSE_ENOUGH < ratio < _CLOSE_ENOUGH or wanted == scale:
            break
    return scale, divergence


def _mean_difference(pair: Sequence[Sequence[int]], runtime: Runtime) -> FloatArray:
    """In the worker. Over the tokens that both texts end with."""
    count = max(1, shared_length(pair[0][::-1], pair[1][::-1]))
    first, second = cast(Steerable, runtime).layer_outputs(pair)
    return np.asarray((first[:, -count:] - second[:, -count:]).mean(axis=1))


def _divergence(directions: FloatArray, texts: Sequence[Sequence[int]], runtime: Runtime) -> float:
    """In the worker. The mean over both signs, and over each text's last tokens."""
    (steering := Steering(runtime)).check(0)

    def logprobs(vector: ControlVector | None) -> FloatArray:
        steering.use(vector)
        rows, step = list[FloatArray](), runtime.facts.step_tokens
        for tokens in texts:
            for at in range(0, len(tokens), step):
                part = [*tokens[at : at + step]]
                wanted = at + len(part) - max(at, len(tokens) - _REPLY_TOKENS)
                rows.extend(runtime.run([Span(0, at, part, max(0, wanted))])[0])
            runtime.truncate(0, 0)
        return np.stack([row - log_total(row) for row in rows])

    steered = [logprobs(ControlVector(sign * directions)) for sign in (1, -1)]
    plain = logprobs(None)
    return float(np.mean([(np.exp(plain) * (plain - one)).sum(axis=1) for one in steered]))
