"""The model carrying on a notebook's text. It runs to its end, and is saved, whether or not anyone is watching."""

import queue
import threading
import uuid
from collections.abc import Callable
from typing import TypeVar

from loadstone.chat.context import text_request
from loadstone.chat.notebook.store import Notebooks
from loadstone.chat.store.records import ChatSettings
from loadstone.engine.events import End, Failure
from loadstone.errors import BusyError
from loadstone.generation.parser import ParsedDelta
from loadstone.generation.pipeline import Pipeline, ReplyEvent
from loadstone.models.selection import ModelSelection
from loadstone.tasks import Task

_LOOK_SECONDS, _LOOKS_A_SAVE = 0.1, 5
_Result = TypeVar("_Result")


class FreeText:
    def __init__(self, notebooks: Notebooks, models: ModelSelection, pipeline: Pipeline) -> None:
        self.notebooks = notebooks
        self.task: Task | None = None
        self.notebook_id = self.given = self.added = ""  # the model writes in one at a time
        self.notes: list[str] = []
        self._models, self._pipeline = models, pipeline
        self._lock = threading.Lock()

    def is_writing_in(self, notebook_id: str) -> bool:
        return bool(self.task and self.task.running) and notebook_id == self.notebook_id

    @property
    def revision(self) -> str:
        """Changes when an open tab is out of date. What the model writes reaches it by a stream."""
        return self.task.id if self.task and self.task.running else self.notebooks.revision

    def change(self, notebook_id: str, action: Callable[[], _Result]) -> _Result:
        with self._lock:
            if self.is_writing_in(notebook_id):
                raise BusyError("The model is writing in this notebook. Wait for it, or press Stop.")
            return action()

    def start(self, settings: ChatSettings, notebook_id: str = "") -> None:
        with self._lock:
            if self.is_writing_in(self.notebook_id):
                raise BusyError("The model is writing in one of your notebooks. Wait for it, or press Stop there.")
            self.notebook_id = notebook_id or self.notebooks.find()
            self.given, self.added, self.notes = self.notebooks.page(self.notebook_id).text, "", []
            self.task = Task("Writing").start(lambda task: self._write(task, settings))

    def stop(self) -> None:
        if self.task:
            self.task.cancel()

    def close(self) -> None:
        self.stop()
        if self.task:
            self.task.ended.wait(2)

    def _write(self, task: Task, settings: ChatSettings) -> None:
        endings: queue.SimpleQueue[End | Failure] = queue.SimpleQueue()
        writer, looks = uuid.uuid4().hex, 0

        def listen(event: ReplyEvent) -> None:
            if isinstance(event, ParsedDelta):
                self.added += event.answer
            elif isinstance(event, End | Failure):
                endings.put(event)

        with self._models.lease() as model:
            generation = self._pipeline(model, text_request(model, settings, self.given))
            task.raise_if_cancelled()
            cancel = generation.start(listen, hold=False)
            try:
                while (ending := _next(endings)) is None:
                    if task.cancelled.is_set():
                        task.cancelled.clear()  # once: a second time would give up on the output hooks
                        cancel()
                    if (looks := looks + 1) % _LOOKS_A_SAVE == 0:
                        self.notebooks.save(self.given + self.added, writer, None, self.notebook_id)
            except BaseException:
                cancel()
                raise
        self.added = self.added if generation.shown is None else generation.shown
        self.notebooks.save(self.given + self.added, writer, None, self.notebook_id)
        if isinstance(ending, Failure):
            raise ending.error
        self.notes = list(generation.chain.notes)
        if dropped := generation.prompt.dropped:
            why = "The text is longer than the context"
            self.notes.append(f"{why}, so the model did not see its first {dropped:,} tokens.")
        if ending.reason == "stop" and not self.added:
            self.notes.append("The model takes the text to end here.")


def _next(endings: queue.SimpleQueue[End | Failure]) -> End | Failure | None:
    try:
        return endings.get(timeout=_LOOK_SECONDS)
    except queue.Empty:
        return None
