"""A model in a worker process of this machine."""

import itertools
import queue
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

import psutil

from loadstone.engine.events import Delta, Event, Failure, Waiting
from loadstone.engine.kept_prefixes import SentPrefixes
from loadstone.engine.kv_prefix import KvPrefix
from loadstone.engine.pictures import Layout, Tile
from loadstone.engine.request import Request
from loadstone.engine.runtime import Runtime
from loadstone.engine.tokenizers.long_texts import encode_in_pieces
from loadstone.engine.worker import Adapt, LayOut, Ready, RuntimeCall, Save, serve
from loadstone.errors import ContextOverflowError, LoadError, LoadstoneError, OutOfMemoryError, WorkerError
from loadstone.message import Image
from loadstone.models.model import Capabilities, Model
from loadstone.models.plan import LoadPlan, RemoteConfig
from loadstone.people import acting
from loadstone.process.child import Parent
from loadstone.process.parent import Child
from loadstone.process.scratch import Scratch
from loadstone.process.warm_worker import WarmWorker
from loadstone.runtimes.opening import open_runtime
from loadstone.settings import limit_hint
from loadstone.tasks import Task

T = TypeVar("T")

_SPELT_AT_ONCE = 8192
_LAYOUTS_KEPT = 512
_SAVING_PATIENCE = 10  # seconds. The worker stops by itself well before, unless the disk is slow
_LOST_PEER = re.compile("Connection (closed|reset)|Broken pipe|NCCL error")


class LocalModel(Model):
    """Owns the worker, its other ranks and its offload files. When one process ends, all of them go."""

    def __init__(self, load_plan: LoadPlan, warm_worker: WarmWorker, task: Task | None = None) -> None:
        self.load_plan = load_plan
        self._numbers = itertools.count()
        self._listeners: dict[int, Callable[[Any], None]] = {}
        self._cause: LoadstoneError | None = None
        self._lock = threading.Lock()  # guards `failure`, `_listeners` and `_layouts`
        self._heard, self._worked = time.monotonic(), (0.0, 0.0)  # its CPU time, and when that last changed
        self._may_have_to_save = False
        self._prefixes, self._sending = SentPrefixes(), threading.Lock()
        self._held, self._clearing = ExitStack(), threading.Lock()
        try:
            if load_plan.scratch:
                self._held.enter_context(closing(Scratch(load_plan.scratch)))
            work = self._work(load_plan)
            if load_plan.runtime != "ggml" and load_plan.from_warm_worker:
                self._child = warm_worker.child(work, "model", load_plan.environment, task)
            else:
                self._child = Child(work, "model", environment=load_plan.environment)
            self._held.callback(self._child.close)
            self._rank_group = (
                self._held.enter_context(closing(load_plan.rank_group(self._rank_failed)))
                if load_plan.rank_group
                else None
            )
            ready: Ready = self._child.wait(task)
        except BaseException as error:
            if isinstance(error, WorkerError):
                self._wait_for_cause(error)
            cause = self._cause or error
            self._clear_up()
            raise (LoadError(str(cause)) if isinstance(cause, WorkerError) else cause) from None
        lent_template = None if ready.tokenizer.chat_template else load_plan.modelfile.template
        self.pid, self.runtime = ready.pid, ready.runtime
        self.tokenizer = ready.tokenizer.with_template(load_plan.chat_template or lent_template)
        self.capabilities = Capabilities(pictures=self.runtime.sees)
        self._layouts = OrderedDict[tuple[str, str, str], Layout]()  # by the person too, as a hit shows in the timing
        self._child.route_to(self._deliver)

    @property
    def pids(self) -> list[int]:
        return [] if self.failure or not self.pid else [self.pid, *(self._rank_group.pids if self._rank_group else ())]

    def encode(self, text: str, most: int | None = None) -> tuple[int, ...]:
        tokens: list[int] = []
        # A prompt that fits the context is nearly always one piece. Between pieces, others get their turn.
        for piece in encode_in_pieces(partial(self._await, timeout=None), text, 3 * self.most_counted):
            tokens += piece
            if most is not None and len(tokens) > most:
                break
        return tuple(tokens)

    def pieces(self, tokens: tuple[int, ...]) -> tuple[bytes, ...]:
        self._check_ids(tokens)
        parts = (tokens[start : start + _SPELT_AT_ONCE] for start in range(0, len(tokens), _SPELT_AT_ONCE))
        return tuple(piece for part in parts for piece in self._await(part, None))

    def layout(self, image: Image, mark: str) -> Layout:
        self.check_sees()
        key = acting().name, image.digest, mark
        layout = self._layouts.get(key) or self._await(LayOut(image, mark), None)
        with self._lock:
            self._layouts[key] = layout
            self._layouts.move_to_end(key)
            if len(self._layouts) > _LAYOUTS_KEPT:
                self._layouts.popitem(last=False)
        return layout

    def picture_tokens(self, image: Image) -> int | None:
        if not self.capabilities.pictures or self.failure:
            return None
        layout = self.layout(image, "")
        marks = self.encode("".join(part for part in layout if isinstance(part, str)))
        tiles = sum(part.length for part in layout if isinstance(part, Tile))
        return tiles + len(marks) - (self.tokenizer.automatic_bos is not None)

    def end_if_hung(self, seconds: float) -> None:
        """If it owes an answer, and has been silent for that long, or for a tenth of it without any work."""
        with suppress(psutil.Error):
            now, worked = time.monotonic(), sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in self.pids)
            if not self._listeners:
                self._heard = now
            if worked != self._worked[0]:
                self._worked = worked, now
            silent = now - self._heard
            if silent > seconds or min(silent, now - self._worked[1]) > seconds / 10:
                self._note(WorkerError(f"The model process hung for {silent:.0f} s. {limit_hint('stall_seconds')}"))
                self._child.close()

    def adapt(self, load_plan: LoadPlan) -> None:
        self._await(Adapt(load_plan.adapter), None)
        self.load_plan = load_plan

    def call_runtime(self, work: Callable[[Runtime], T]) -> T:
        return cast(T, self._await(RuntimeCall(work), None)[0])

    def _await(self, payload: object, timeout: float | None) -> tuple[Any, ...]:
        answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._ask(payload, answers.put)
        answer = answers.get(timeout=timeout)
        if isinstance(answer, list):
            return tuple(answer)
        raise answer.error if isinstance(answer, Failure) else answer

    def responds(self, timeout: float) -> bool:
        try:
            self._await("", timeout)
        except (queue.Empty, LoadstoneError):
            return False
        return True

    def check(self, request: Request) -> None:
        facts = self.runtime
        if not any(len(part) for part in request.prompt if not isinstance(part, KvPrefix)):  # that gives no scores
            raise LoadstoneError("The prompt is empty. Give at least one token.")
        if request.length + (request.max_tokens != 0) > facts.context_length:
            count = f"more than {self.most_counted}" if request.length > self.most_counted else request.length
            raise ContextOverflowError(
                f"The prompt has {count} tokens, and the context of {self.name} holds "
                f"{facts.context_length}, reply included. Shorten it, or load the model with a larger context_length."
            )
        self._check_ids((*request.tokens, *(token for token, _ in request.sampling.logit_bias)))

    def _check_ids(self, tokens: tuple[int, ...]) -> None:
        size = self.runtime.vocab_size
        for token in tokens:
            if not 0 <= token < size:
                raise LoadstoneError(f"{self.name} has no token {token}: its ids are 0 to {size - 1}.")

    def generate(self, request: Request, listener: Callable[[Event], None]) -> Callable[[], None]:
        self.check(request)
        # Control tokens leave no text, so a stop string that spells one has to match the token itself.
        spelled = {self.tokenizer.control_tokens[s] for s in request.stop if s in self.tokenizer.control_tokens}
        ends = request.end_tokens | self.load_plan.end_tokens | self.tokenizer.end_tokens
        ends |= spelled - request.shown_tokens
        self._may_have_to_save |= bool(request.cache_folder)
        number = self._ask(replace(request, end_tokens=ends, owner=acting().name), listener)
        return partial(self._child.send, (number, None))

    def close(self, reason: LoadstoneError) -> None:
        saved = threading.Event()
        with self._lock:
            is_alive, self.failure = self.failure is None, self.failure or reason
            cut_short, number = dict(self._listeners), next(self._numbers)
            # The worker is about to cancel them, which is not what their readers should hear.
            self._listeners = {**dict.fromkeys(cut_short, lambda _: None), number: lambda _: saved.set()}
        for listener in cut_short.values():
            listener(Failure(self.failure))
        if is_alive and self._may_have_to_save and not isinstance(reason, WorkerError):
            self._child.send((number, Save()))
            saved.wait(_SAVING_PATIENCE)
        self._clear_up()

    def _work(self, load_plan: LoadPlan) -> Callable[[Parent], None]:
        """What its process does."""
        assert not isinstance(load_plan.runtime_config, RemoteConfig)
        open_draft = partial(open_runtime, load_plan.draft) if load_plan.draft else None
        open_model = partial(open_runtime, load_plan.runtime_config)
        return partial(serve, open_model, open_draft, load_plan.tuning, load_plan.adapter, load_plan.scratch)

    def _clear_up(self) -> None:
        with self._clearing:
            self._held.close()

    def _note(self, error: LoadstoneError) -> LoadstoneError:
        """The first cause stands."""
        with self._lock:
            if self.failure is None:
                self._cause, self.oom = error, error if isinstance(error, OutOfMemoryError) else None
                smaller = ", with a smaller plan if there is one" if self.oom and not self.load_plan.second_try else ""
                self.failure = WorkerError(f"{error} The next message starts it again{smaller}.")
            return self.failure

    def _rank_failed(self, error: LoadstoneError) -> None:
        """The other ranks would wait for it for ever."""

        def end() -> None:
            self._wait_for_cause(error)
            self._note(error)
            self._child.close()

        threading.Thread(target=end, daemon=True).start()

    def _wait_for_cause(self, error: LoadstoneError) -> None:
        """A rank that has only lost its peer should not be blamed."""
        deadline = time.monotonic() + 2
        while _LOST_PEER.search(str(error)) and self.failure is None and time.monotonic() < deadline:
            time.sleep(0.05)

    def _ask(self, payload: object, listener: Callable[[Any], None]) -> int:
        with self._lock:
            number, failure = next(self._numbers), self.failure
            if failure is None:
                self._heard = self._heard if self._listeners else time.monotonic()
                self._listeners[number] = listener
        if failure is not None:
            listener(Failure(failure))
        elif isinstance(payload, Request):
            with self._sending:  # so that the worker meets them in the same order
                self._child.send((number, self._prefixes.pack(payload)))
        else:
            self._child.send((number, payload))
        return number

    def _deliver(self, message: list[tuple[int, object]] | LoadstoneError) -> None:
        if isinstance(message, LoadstoneError):
            self._wait_for_cause(message)
            failure = self._note(message)
            with self._lock:
                listeners, self._listeners = self._listeners, {}
            for listener in listeners.values():
                listener(Failure(failure))
            self._clear_up()
            return
        self._heard = time.monotonic()
        for number, answer in message:
            with self._lock:
                more = isinstance(answer, Waiting | Delta)
                listener = self._listeners[number] if more else self._listeners.pop(number)
            listener(answer)
