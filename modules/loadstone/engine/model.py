"""A loaded model, as the web process sees it."""

import itertools
import queue
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from loadstone.catalog.hardware import Gpu
from loadstone.engine.messages import SAMPLING_RANGES, Delta, Event, Failure, Request, Sampling
from loadstone.engine.process import Child
from loadstone.engine.runtime import Adapter, Recipe
from loadstone.engine.worker import Adapt, Ready, serve
from loadstone.errors import ContextOverflowError, LoadError, LoadstoneError, WorkerError
from loadstone.settings import Options
from loadstone.tasks import Task


@dataclass(frozen=True)
class Route:
    """How a model is run, and why that way. It is enough to start the model again."""

    model_name: str
    loader: str
    options: Options
    runtime: str
    summary: str
    recipe: Recipe
    notes: tuple[str, ...] = ()
    sampling_defaults: Mapping[str, float] = field(default_factory=dict)
    end_tokens: frozenset[int] = frozenset()
    gpus_before: tuple[Gpu, ...] = ()
    reason: str = ""  # why `auto` chose it
    adapter: Adapter | None = None
    environment: Mapping[str, str] = field(default_factory=dict)  # the worker's, under any that the user has set


class Model:
    """Owns the worker process. Any thread may call any method."""

    def __init__(self, route: Route, task: Task | None = None) -> None:
        self.route = route
        self.failure: LoadstoneError | None = None  # set once the worker has gone
        self._numbers = itertools.count()
        self._listeners: dict[int, Callable[[Any], None]] = {}
        self._lock = threading.Lock()  # guards `failure` and `_listeners`
        self._child = Child(partial(serve, route.recipe, route.adapter), "model", environment=route.environment)
        try:
            ready: Ready = self._child.wait(task)
        except BaseException as error:
            self._child.close()
            if isinstance(error, WorkerError):
                raise LoadError(str(error)) from None
            raise
        self.pid, self.runtime, self.vocabulary = ready.pid, ready.runtime, ready.vocabulary
        self._child.route_to(self._deliver)

    @property
    def name(self) -> str:
        return self.route.model_name

    @property
    def notes(self) -> tuple[str, ...]:
        adapter = self.route.adapter
        adapted = (f"The LoRA {adapter.name} is applied, at scale {adapter.scale:g}.",) if adapter else ()
        return self.route.notes + self.runtime.notes + adapted

    def sampling(self, **chosen: Any) -> Sampling:
        """The model's own defaults, under whatever the user chose."""
        values: dict[str, Any] = {
            name: min(max(value, SAMPLING_RANGES[name][0]), SAMPLING_RANGES[name][1])
            for name, value in self.route.sampling_defaults.items()
        }
        values |= {name: value for name, value in chosen.items() if value is not None}
        values["top_k"] = int(values.get("top_k", 0))
        return Sampling(**values)

    def encode(self, text: str, timeout: float | None = None) -> tuple[int, ...]:
        return self._await(text, timeout)

    def adapt(self, route: Route) -> None:
        """Take on a route that differs from this one in its adapter alone."""
        self._await(Adapt(route.adapter), None)
        self.route = route

    def _await(self, payload: str | Adapt, timeout: float | None) -> tuple[int, ...]:
        answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._ask(payload, answers.put)
        answer = answers.get(timeout=timeout)
        if isinstance(answer, list):
            return tuple(answer)
        raise answer.error if isinstance(answer, Failure) else answer

    def responds(self, timeout: float) -> bool:
        try:
            self.encode("", timeout)
        except (queue.Empty, LoadstoneError):
            return False
        return True

    def check(self, request: Request) -> None:
        facts = self.runtime
        if request.length == 0:
            raise LoadstoneError("The prompt is empty. Give at least one token.")
        if request.length + (request.max_tokens != 0) > facts.context_length:
            raise ContextOverflowError(
                f"The prompt has {request.length} tokens, and the context of {self.name} holds "
                f"{facts.context_length}, reply included. Shorten it, or load the model with a larger context_length."
            )
        for token in (*request.tokens, *(token for token, _ in request.sampling.logit_bias)):
            if not 0 <= token < facts.vocabulary_size:
                raise LoadstoneError(f"{self.name} has no token {token}: its ids are 0 to {facts.vocabulary_size - 1}.")

    def generate(self, request: Request, listener: Callable[[Event], None]) -> Callable[[], None]:
        """Start a reply, and return the function that cancels it. `listener` must not block."""
        self.check(request)
        # Control tokens leave no text, so a stop string that spells one has to match the token itself.
        spelled = {self.vocabulary.control_tokens[s] for s in request.stop if s in self.vocabulary.control_tokens}
        ends = request.end_tokens | self.route.end_tokens | self.vocabulary.end_tokens | spelled
        number = self._ask(replace(request, end_tokens=ends), listener)
        return partial(self._child.send, (number, None))

    def close(self, reason: LoadstoneError) -> None:
        """End the worker. Replies in progress fail with `reason`."""
        with self._lock:
            self.failure = self.failure or reason
        self._child.close()

    def _ask(self, payload: str | Request | Adapt, listener: Callable[[Any], None]) -> int:
        with self._lock:
            number, failure = next(self._numbers), self.failure
            if failure is None:
                self._listeners[number] = listener
        if failure is None:
            self._child.send((number, payload))
        else:
            listener(Failure(failure))
        return number

    def _deliver(self, message: list[tuple[int, object]] | LoadstoneError) -> None:
        if isinstance(message, LoadstoneError):
            with self._lock:
                self.failure = self.failure or WorkerError(f"{message} The next message starts it again.")
                listeners, self._listeners = self._listeners, {}
            for listener in listeners.values():
                listener(Failure(self.failure))
            return
        for number, answer in message:
            with self._lock:
                listener = self._listeners[number] if isinstance(answer, Delta) else self._listeners.pop(number)
            listener(answer)
