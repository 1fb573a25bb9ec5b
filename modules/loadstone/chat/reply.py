"""One reply being written into a stored chat. It runs to its end whether or not anyone is watching."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from loadstone.chat.context import ChatContext, base_request
from loadstone.chat.store.chats import ChatStore
from loadstone.chat.store.records import Message, Status, Trace
from loadstone.engine.events import Delta, End, Event, Failure, TokenScore, Waiting
from loadstone.engine.request import Request
from loadstone.engine.tokenizers.base import REASONING_TAGS
from loadstone.errors import LoadstoneError
from loadstone.extension.host import Extensions
from loadstone.generation.pipeline import Run
from loadstone.generation.prompts import Prompter
from loadstone.generation.templates import thinking_switch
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
        self._run: Run | None = None
        self._control_tokens: set[str] = set()

    def write(
        self, lease: Leaser, prompter: Prompter, extensions: Extensions, brief: ChatContext,
        read_past: Callable[[], list[Message]],
    ) -> None:  # fmt: skip
        try:
            self.stage = "Waiting for the model"
            with lease(self._load_cancelled) as model:
                if not self.ended.is_set():
                    run = Run(model, prompter, extensions.chain(model, is_chat=True))
                    self._prepare(run, model, base_request(model, prompter, brief.settings), brief, read_past())
                    self._generate(run)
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

    def _prepare(self, run: Run, model: Model, base: Request, brief: ChatContext, past: list[Message]) -> None:
        self.stage, settings = "Reading the chat", brief.settings
        self.details = self.details | {
            "model": model.name,
            "loader": model.load_plan.loader,
            "runtime": model.load_plan.runtime,
            "options": dict(model.load_plan.options),
            "soft_prompt": " + ".join(map(str, settings.mix)),
            "context_length": model.runtime.context_length,
            **({"thinking": settings.thinking} if thinking_switch(model.tokenizer) else {}),
        }
        # Another server may refuse to give probabilities, and the reply with them.
        scored = None if model.load_plan.runtime == "remote" else _ALTERNATIVES
        run.chat(brief.order(past), replace(base, logprobs=scored))
        if run.typed and run.typed != (past[-1].content,) * 2:
            (own, shown), asked = run.typed, past[-1]
            self._store.save_reply(asked.id, shown, "done", asked.details | {"for_model": own})
        request = run.prompt.request
        limits = {"max_tokens": request.max_tokens, "stop": settings.stop}
        self.details = self.details | {"sampling": asdict(request.sampling), **limits, "dropped": run.dropped}
        self._control_tokens = model.tokenizer.control_tokens.keys() - REASONING_TAGS

    def _generate(self, run: Run) -> None:
        events: queue.SimpleQueue[End | Failure] = queue.SimpleQueue()

        def listen(event: Event) -> None:
            # Text is joined where it arrives: waking this thread for each token would take a core from the model.
            if isinstance(event, Delta):
                self.text, self.stage = self.text + event.text, ""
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
            self._run, self.text = run, run.beginning
            self._cancel = run.start(listen, hold=False)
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
            if run := self._run:
                added = {"notes": list(run.chain.notes), "tool_calls": [asdict(call) for call in run.calls]}
                details |= {name: value for name, value in added.items() if value}
                if run.shown not in (None, self.text):
                    details["for_model"], self.text = self.text, str(run.shown)
            self.details = self.details | details | {"ended": time.time()}
            self._save(status, self._trace(run) if run else None)
            self.status = status
            self.ended.set()

    def _trace(self, run: Run) -> Trace:
        scored = [((one.piece, one.logprob or 0), *one.alternatives) for one in self._scores]
        tokens = [[(piece.decode("latin-1"), round(value, 3)) for piece, value in token] for token in scored]
        controls = {text for token in tokens for text, _ in token} & self._control_tokens
        return Trace(run.prompt.text, run.beginning, tokens, sorted(controls))

    def _save(self, status: Status, trace: Trace | None = None) -> None:
        self.details = {key: value for key, value in self.details.items() if key != "unsaved"}
        try:
            self._store.save_reply(self.id, self.text, status, self.details, trace)
        except LoadstoneError as error:  # the reply goes on, and stays on screen
            self.details = self.details | {"unsaved": str(error)}
