"""One reply being written into a stored chat. It runs to its end whether or not anyone is watching."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from loadstone.chat.store.chats import ChatStore
from loadstone.chat.store.records import Status, Trace
from loadstone.engine.events import End, Failure, TokenScore, Waiting
from loadstone.engine.tokenizers.base import REASONING_TAGS
from loadstone.errors import LoadstoneError
from loadstone.generation.parser import ParsedDelta
from loadstone.generation.pipeline import Generation, Pipeline, ReplyEvent
from loadstone.generation.request import GenerationRequest
from loadstone.models.model import Model
from loadstone.models.residency import Lease

log = logging.getLogger(__name__)

_SAVE_SECONDS = 0.5
_ALTERNATIVES = 5

Leaser = Callable[[threading.Event], Lease]  # setting the event cancels the load, or the wait for one


class Reply:
    """Its own thread writes `text`, `stage` and `details`; any thread may read them, or stop it."""

    def __init__(self, store: ChatStore, message_id: int, text: str = "", **details: object) -> None:
        self.id, self.text = message_id, text
        self.stage = "Waiting for its turn"  # what to show while no text comes
        self.details: dict[str, Any] = details
        self.status: Status = "streaming"
        self.ended = threading.Event()
        self._load_cancelled = threading.Event()
        self._store, self._scores = store, list[TokenScore]()
        self._cancel: Callable[[], None] | None = None
        self._lock = threading.Lock()  # makes starting, stopping and ending take turns
        self._generation: Generation | None = None
        self._control_tokens: set[str] = set()

    def write(self, lease: Leaser, ask: Callable[[Model], GenerationRequest], pipeline: Pipeline) -> None:
        try:
            self.stage = "Waiting for the model"
            with lease(self._load_cancelled) as model:
                if not self.ended.is_set():
                    self._generate(self._prepare(model, ask(model), pipeline))
        except LoadstoneError as error:
            if self._load_cancelled.is_set():  # the load's own Cancel button sets it too
                self._end("stopped")
            else:
                self._end("failed", error=str(error))
        except Exception as error:
            log.exception("A reply failed.")
            self._end("failed", error=f"{type(error).__name__}: {error}")

    def stop(self) -> None:
        with self._lock:
            if self._cancel:
                self._cancel()
                return
            self._cancel = lambda: None  # tells `_generate` not to start
        self._load_cancelled.set()
        self._end("stopped")

    def _prepare(self, model: Model, request: GenerationRequest, pipeline: Pipeline) -> Generation:
        self.stage = "Reading the chat"
        self.details = self.details | {
            "model": model.name,
            "loader": model.load_plan.loader,
            "runtime": model.load_plan.runtime,
            "options": dict(model.load_plan.options),
            "soft_prompt": " + ".join(map(str, request.mix)),
            "context_length": model.runtime.context_length,
        }
        generation = pipeline(model, replace(request, logprobs=_ALTERNATIVES if model.capabilities.logits else None))
        own = self._store.message(self.id) if generation.typed else None
        asked = self._store.message(own.parent_id) if own and own.parent_id else None
        if generation.typed and asked and generation.typed != (asked.content, asked.content):
            for_model, shown = generation.typed
            self._store.save_reply(asked.id, shown, "done", asked.details | {"for_model": for_model})
        sent = generation.prompt.request
        limits = {"max_tokens": sent.max_tokens, "stop": list(request.stop), "dropped": generation.prompt.dropped}
        self.details = self.details | {"sampling": asdict(sent.sampling), **limits, **generation.prompt.thinking}
        # A branch from one of the reply's tokens needs the marks that came before it.
        self._control_tokens = model.tokenizer.control_tokens.keys() - REASONING_TAGS - {*generation.prompt.controls}
        return generation

    def _generate(self, generation: Generation) -> None:
        events: queue.SimpleQueue[End | Failure] = queue.SimpleQueue()

        def listen(event: ReplyEvent) -> None:
            # Text is joined where it arrives: waking this thread for each token would take a core from the model.
            if isinstance(event, ParsedDelta):
                self.text, self.stage = generation.text, ""
                self._scores += event.scores
            elif isinstance(event, Waiting):
                self.stage = (
                    f"Waiting: number {event.place} in the queue"
                    if event.place
                    else f"Reading the chat: {event.read:.0%}"
                )
            else:
                events.put(event)

        with self._lock:
            if self._cancel:
                return
            self._generation, self.text = generation, generation.beginning
            self._cancel = generation.start(listen, hold=False)
        saved = ""
        while True:
            try:
                event = events.get(timeout=_SAVE_SECONDS)
                break
            except queue.Empty:
                if self.text != saved:
                    saved = self.text
                    self._save("streaming")
        if isinstance(event, Failure):
            raise event.error
        figures = asdict(event) | {"tokens_per_second": event.tokens_per_second}
        del figures["failed_scripts"], figures["stop_string"]
        self._end("stopped" if event.reason == "cancelled" else "done", **figures)

    def _end(self, status: Status, **details: object) -> None:
        with self._lock:
            if self.status != "streaming":
                return
            if generation := self._generation:
                added = {
                    "notes": list(generation.chain.notes),
                    "tool_calls": [asdict(call) for call in generation.tool_uses],
                }
                details |= {name: value for name, value in added.items() if value}
                if generation.shown not in (None, self.text):
                    details["for_model"], self.text = self.text, str(generation.shown)
            self.details = self.details | details | {"ended": time.time()}
            self._save(status, self._trace(generation) if generation else None)
            self.status = status
            self.ended.set()

    def _trace(self, generation: Generation) -> Trace:
        scored = [((one.piece, one.logprob or 0), *one.alternatives) for one in self._scores]
        tokens = [[(piece.decode("latin-1"), round(value, 3)) for piece, value in token] for token in scored]
        controls = {text for token in tokens for text, _ in token} & self._control_tokens
        return Trace(generation.prompt.text, generation.beginning, tokens, sorted(controls))

    def _save(self, status: Status, trace: Trace | None = None) -> None:
        self.details = {key: value for key, value in self.details.items() if key != "unsaved"}
        try:
            self._store.save_reply(self.id, self.text, status, self.details, trace)
        except LoadstoneError as error:  # the reply goes on, and stays on screen
            self.details = self.details | {"unsaved": str(error)}
