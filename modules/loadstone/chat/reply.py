"""One reply being written into a stored chat. It runs to its end whether or not anyone is watching."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from loadstone.chat.store.chats import ChatStore
from loadstone.chat.store.records import Status, Trace
from loadstone.chat.tools import ChatTools
from loadstone.chat.turns import shown_count
from loadstone.engine.events import End, Failure, TokenScore, Waiting
from loadstone.engine.tokenizers.base import REASONING_TAGS
from loadstone.errors import ContextOverflowError, LoadstoneError
from loadstone.generation.parser import ParsedDelta
from loadstone.generation.pipeline import Generation, Pipeline, ReplyEvent
from loadstone.generation.request import GenerationRequest
from loadstone.generation.stopping import Stop, Stopped
from loadstone.generation.tool_use import ToolUse
from loadstone.message import Image, Message
from loadstone.models.model import Model
from loadstone.models.residency import Lease
from loadstone.units import format_number

log = logging.getLogger(__name__)

_SAVE_SECONDS = 0.5
_SAVING_SHARE = 0.05  # of the time. A reply with long results in it is saved less often
_ALTERNATIVES = 5

Leaser = Callable[[threading.Event], Lease]  # setting the event cancels the load, or the wait for one


class Reply:
    """Its own threads write `text`, `stage` and `details`; any thread may read them, or stop it.

    It is its tool loop's `ToolHost`. Any tool calls in its first `details` are those of the reply that it carries on.
    """

    def __init__(self, store: ChatStore, message_id: int, text: str = "", **details: object) -> None:
        self.id, self.text = message_id, text
        self.stage = "Waiting for its turn"  # what to show while no text comes
        self.details: dict[str, Any] = details
        self.status: Status = "streaming"
        self.ended = threading.Event()
        self.tools: ChatTools | None = None
        self.earlier = ToolUse.all_in(details)
        self._load_cancelled, self._stop = threading.Event(), Stop()
        self._store, self._scores = store, list[TokenScore]()
        self._cancel: Callable[[], None] | None = None
        self._lock = threading.Lock()  # makes starting, saving, stopping and ending take turns
        self._generation: Generation | None = None
        self._lease: Lease | None = None
        self._control_tokens: set[str] = set()
        self._past: Sequence[Message] = ()

    @property
    def tool_uses(self) -> tuple[ToolUse, ...]:
        return self._generation.tool_uses if self._generation else self.earlier

    def write(
        self, lease: Leaser, ask: Callable[[Model], GenerationRequest], pipeline: Pipeline,
        tools: ChatTools | None = None,
    ) -> None:  # fmt: skip
        self._leaser, self.tools = lease, tools
        try:
            if tools:
                tools.gather(self._stop, lambda stage: setattr(self, "stage", stage))
            model = self.lease_model()
            if not self.ended.is_set():
                self._generate(self._prepare(model, ask(model), pipeline))
        except Stopped:
            self._end("stopped")
        except LoadstoneError as error:
            if self._load_cancelled.is_set():  # the load's own Cancel button sets it too
                self._end("stopped")
            elif isinstance(error, ContextOverflowError) and tools and tools.offered:
                count = format_number(len(tools.offered), "tool")
                self._end("failed", error=f"{error} It describes {count}: you could also choose fewer.")
            else:
                self._end("failed", error=str(error))
        except Exception as error:
            log.exception("A reply failed.")
            self._end("failed", error=f"{type(error).__name__}: {error}")
        finally:
            self.release_model()

    def stop(self) -> None:
        self._load_cancelled.set()
        self._stop.set()
        with self._lock:
            if self._cancel:
                self._cancel()
                return
            self._cancel = lambda: None  # tells `_generate` not to start
        self._end("stopped")

    def lease_model(self) -> Model:
        """For a round. After a wait, the chat may have another model."""
        self.stage = "Waiting for the model"
        self._lease = self._lease or self._leaser(self._load_cancelled)
        model, self._scores, self.stage = self._lease.model, [], "Reading the chat"
        if self._generation and model.name != self.details["model"]:
            said = f"{self.details['model']} began this reply. The model was changed while a tool was waited for."
            self._generation.chain.notes.append(said)
        plan, length = model.load_plan, model.runtime.context_length
        facts = {"loader": plan.loader, "runtime": plan.runtime, "options": dict(plan.options)}
        with self._lock:
            if self.status == "streaming":
                self.details = self.details | {"model": model.name, **facts, "context_length": length}
        # A branch from one of the reply's tokens needs the marks that came before it.
        self._control_tokens = model.tokenizer.control_tokens.keys() - REASONING_TAGS
        return model

    def release_model(self) -> None:
        if lease := self._lease:
            self._lease = None
            lease.release()

    def record(self) -> None:
        with self._lock:
            if self.status == "streaming":
                self._save("streaming")

    def keep_picture(self, image: Image) -> str:
        return self._store.pictures.add(image, self.id)

    def picture(self, digest: str) -> Image:
        return self._store.pictures.get(digest)

    def _prepare(self, model: Model, request: GenerationRequest, pipeline: Pipeline) -> Generation:
        self.details = self.details | {"soft_prompt": " + ".join(map(str, request.mix))}
        request = replace(request, logprobs=_ALTERNATIVES if model.capabilities.logits else None)
        generation = pipeline(model, request, self)
        generation.chain.notes += self.tools.notes if self.tools else []
        own = self._store.message(self.id) if generation.typed else None
        asked = self._store.message(own.parent_id) if own and own.parent_id else None
        if generation.typed and asked and generation.typed != (asked.content, asked.content):
            for_model, shown = generation.typed
            self._store.save_reply(asked.id, shown, "done", asked.details | {"for_model": for_model})
        sent, self._past = generation.prompt.request, request.messages or ()
        dropped = shown_count(self._past, generation.prompt.dropped)
        limits = {"max_tokens": sent.max_tokens, "stop": list(request.stop), "dropped": dropped}
        self.details = self.details | {"sampling": asdict(sent.sampling), **limits, **generation.prompt.thinking}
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
        saved, seconds = "", _SAVE_SECONDS
        while True:
            try:
                event = events.get(timeout=seconds)
                break
            except queue.Empty:
                if self.text != saved:
                    saved, started = self.text, time.monotonic()
                    self.record()
                    seconds = max(_SAVE_SECONDS, (time.monotonic() - started) / _SAVING_SHARE)
        if isinstance(event, Failure):
            raise event.error
        dropped = shown_count(self._past, generation.prompt.dropped)  # a tool's result may have pushed more out
        figures = asdict(event) | {"tokens_per_second": event.tokens_per_second, "dropped": dropped}
        del figures["failed_scripts"], figures["stop_string"]
        self._end("stopped" if event.reason == "cancelled" else "done", **figures)

    def _end(self, status: Status, **details: object) -> None:
        with self._lock:
            if self.status != "streaming":
                return
            if generation := self._generation:
                if notes := [*self.details.get("notes", ()), *generation.chain.notes]:
                    details["notes"] = notes
                if generation.shown not in (None, self.text):
                    details["for_model"], self.text = self.text, str(generation.shown)
            self.details = self.details | details | {"ended": time.time()}
            self._save(status, self._trace(generation) if generation else None)
            self.status = status
            self.ended.set()

    def _trace(self, generation: Generation) -> Trace:
        """Of the last round."""
        scored = [((one.piece, one.logprob or 0), *one.alternatives) for one in self._scores]
        tokens = [[(piece.decode("latin-1"), round(value, 3)) for piece, value in token] for token in scored]
        controls = {text for token in tokens for text, _ in token} & self._control_tokens
        controls -= {*generation.prompt.controls}
        return Trace(generation.prompt.text, generation.beginning, tokens, sorted(controls))

    def _save(self, status: Status, trace: Trace | None = None) -> None:
        calls = {"tool_calls": [use.stored for use in uses]} if (uses := self.tool_uses) else {}
        self.details = {key: value for key, value in self.details.items() if key != "unsaved"} | calls
        try:
            self._store.save_reply(self.id, self.text, status, self.details, trace)
        except LoadstoneError as error:  # the reply goes on, and stays on screen
            self.details = self.details | {"unsaved": str(error)}
