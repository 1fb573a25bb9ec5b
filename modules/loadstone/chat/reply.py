"""One reply being written into a stored chat. It runs to its end whether or not anyone is watching."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from loadstone.chat.fitting import fit_chat
from loadstone.chat.prompts import Prompter
from loadstone.chat.records import ChatSettings, Message, Status
from loadstone.chat.store import ChatStore
from loadstone.chat.templates import Turn
from loadstone.engine.host import Lease
from loadstone.engine.messages import Delta, End, Event, Failure, Request, Waiting
from loadstone.engine.model import Model
from loadstone.errors import LoadstoneError

log = logging.getLogger(__name__)

_SAVE_SECONDS = 0.5
# For a model whose config names no sampling. Its raw distribution makes for poor conversation.
_CHAT_SAMPLING = {"temperature": 0.7, "min_p": 0.05}


def chat_sampling(model: Model | None) -> dict[str, float]:
    return dict((model and (model.route.sampling_defaults or model.route.chat_sampling)) or _CHAT_SAMPLING)


def base_request(model: Model, prompter: Prompter, settings: ChatSettings) -> Request:
    return Request(
        tokens=(),
        sampling=model.sampling(**chat_sampling(model) | settings.sampling, seed=settings.seed),
        max_tokens=settings.max_tokens,
        rows=prompter.rows(model, settings.mix),
        stop=tuple(settings.stop),
    )


class Reply:
    """Its own thread writes `text`, `stage` and `details`; any thread may read them, or stop it."""

    def __init__(self, store: ChatStore, message_id: int) -> None:
        self.id = message_id
        self.text = ""
        self.stage = "Waiting for the model"  # what to show while no text comes
        self.details: dict[str, Any] = {}
        self.status: Status = "streaming"
        self.ended = threading.Event()
        self._store = store
        self._cancel: Callable[[], None] | None = None
        self._lock = threading.Lock()  # makes starting, stopping and ending take turns

    def write(
        self, lease: Callable[[], Lease], prompter: Prompter, settings: ChatSettings, past: list[Message]
    ) -> None:
        try:
            with lease() as model:
                self._generate(model, self._request(model, prompter, settings, past))
        except LoadstoneError as error:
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
        self._end("stopped")

    def _request(self, model: Model, prompter: Prompter, settings: ChatSettings, past: list[Message]) -> Request:
        self.stage = "Reading the chat"
        base, context = base_request(model, prompter, settings), model.runtime.context_length
        turns = [Turn("system", settings.system_prompt)] if settings.system_prompt.strip() else []
        turns += [Turn(message.role, message.content) for message in past if message.content]
        dropped = next((m.details["dropped"] for m in reversed(past) if "dropped" in m.details), 0)
        request, dropped = fit_chat(turns, lambda kept: prompter.chat(model, kept, base), context, dropped)
        self.details = {
            "model": model.name,
            "loader": model.route.loader,
            "runtime": model.route.runtime,
            "soft_prompt": " + ".join(map(str, settings.mix)),
            "sampling": asdict(request.sampling),
            "context_length": context,
            "dropped": dropped,
        }
        return request

    def _generate(self, model: Model, request: Request) -> None:
        events: queue.SimpleQueue[End | Failure] = queue.SimpleQueue()

        def listen(event: Event) -> None:
            # Text is joined where it arrives: waking this thread for each token would take a core from the model.
            if isinstance(event, Delta):
                self.text, self.stage = self.text + event.text, ""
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
            self._cancel = model.generate(request, listen)
        saved = ""
        while True:
            try:
                event = events.get(timeout=_SAVE_SECONDS)
                break
            except queue.Empty:
                if self.text != saved:
                    saved = self.text
                    self._save("streaming")
        if isinstance(event, End):
            figures = asdict(event) | {"tokens_per_second": event.tokens_per_second}
            self._end("stopped" if event.reason == "cancelled" else "done", **figures)
        else:
            raise event.error

    def _end(self, status: Status, **details: object) -> None:
        with self._lock:
            if self.status == "streaming":
                self.details = self.details | details | {"ended": time.time()}
                self._save(status)
                self.status = status
                self.ended.set()

    def _save(self, status: Status) -> None:
        self.details = {key: value for key, value in self.details.items() if key != "unsaved"}
        try:
            self._store.save_reply(self.id, self.text, status, self.details)
        except LoadstoneError as error:  # the reply goes on, and stays on screen
            self.details = self.details | {"unsaved": str(error)}
