"""The embedding model with which documents are searched. It is fetched and loaded at first use, for anyone."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from loadstone.engine.runtime import FloatArray
from loadstone.errors import LoadError
from loadstone.models.catalog.entry import ModelEntry
from loadstone.models.catalog.hub import DownloadError
from loadstone.models.downloads import Downloads
from loadstone.models.encoder import EncoderModel, require_task
from loadstone.models.manager import ModelManager
from loadstone.models.planner import fingerprint_of
from loadstone.models.selection import SUGGESTED_ENCODERS
from loadstone.retrieval.passages import LONGEST, Embedded, split_passages
from loadstone.tasks import Task

MODEL_SETTING, DEFAULT_MODEL = "documents-model", SUGGESTED_ENCODERS["embed"]
_MOST_TOKENS = 256  # of a passage
_UNDER_ONE_LEASE = 128  # passages. A switch waits for no more than these


class Embedder:
    def __init__(self, manager: ModelManager, downloads: Downloads, model: object = None) -> None:
        self._manager, self._downloads, self._model = manager, downloads, str(model or DEFAULT_MODEL)
        self._fetching = threading.Lock()

    @property
    def name(self) -> str:
        """It changes when vectors would no longer be comparable, and so also with the first fetch."""
        entry = self._entry()
        return f"{self._model} {fingerprint_of(entry)}" if entry else self._model

    def provide(self, task: Task | None = None) -> str:
        """Fetches the model if it is not there, and returns its name in the catalog. `task` can only cancel that."""
        if (entry := self._entry()) is None:
            title, cancelled = f"Fetching {self._model}, to search documents", task.cancelled if task else None
            with self._manager.aside(title, cancelled) as fetching, taking(self._fetching, fetching):
                entry = self._entry() or self._fetch(fetching)
        if entry.problem:
            raise LoadError(f"{entry.name}, which searches the documents, cannot be loaded. {entry.problem}")
        require_task(entry.name, entry.task, "embed")
        return entry.name

    def embed_document(self, text: str, task: Task | None = None) -> Embedded:
        passages, vectors, detail = list[str](), list[FloatArray](), task.detail if task else ""
        name, rough = self.provide(task), split_passages(text)
        for start in range(0, len(rough), _UNDER_ONE_LEASE):
            with self._leased(name, task) as (model, quiet):
                if task:
                    task.report(detail, start / len(rough))
                part = _within_limit(model, rough[start : start + _UNDER_ONE_LEASE], "document", quiet)
                vectors.append(model.embed(part, input_type="document", task=quiet).values)
            passages += part
        return Embedded(passages, np.concatenate(vectors) if vectors else np.empty((0, 0), np.float32))

    def embed_query(self, text: str, task: Task | None = None) -> FloatArray:
        """A long message is judged by its end, where its question is likely to be."""
        ending = text.strip()[-LONGEST:]
        with self._leased(self.provide(task), task) as (model, quiet):
            while ending[1:] and model.count([ending], "query", quiet)[0] > model.runtime.context_length:
                ending = ending[len(ending) // 4 + 1 :]
            vector: FloatArray = model.embed([ending or " "], input_type="query", task=quiet).values[0]
        return vector

    @contextmanager
    def _leased(self, name: str, task: Task | None) -> Iterator[tuple[EncoderModel, Task]]:
        """Also a task that is cancelled with `task`, and reports nothing to it."""
        quiet = Task(task.title if task else "Embedding")
        quiet.cancelled = task.cancelled if task else quiet.cancelled
        with self._manager.lease_encoder(name, quiet.cancelled, task) as model:
            assert isinstance(model, EncoderModel)
            yield model, quiet

    def _entry(self) -> ModelEntry | None:
        entry = self._manager.catalog.find(self._model)
        return entry if entry and not entry.incomplete else None

    def _fetch(self, task: Task) -> ModelEntry:
        try:
            return self._manager.catalog.get(self._downloads.fetch(self._model, task))
        except DownloadError as error:
            raise DownloadError(
                f"Documents are searched with {self._model}, which is not in the model folders. {error} Or name "
                f"another embedding model as {MODEL_SETTING}, in the settings file."
            ) from None


@contextmanager
def taking(lock: threading.Lock, task: Task) -> Iterator[None]:
    """Holds the lock, unless the task is cancelled while it waits for it."""
    while not lock.acquire(timeout=0.1):
        task.raise_if_cancelled()
    try:
        yield
    finally:
        lock.release()


def _within_limit(model: EncoderModel, passages: list[str], input_type: str, task: Task) -> list[str]:
    """Some scripts take a token for each letter, so their passages are cut again."""
    most = min(model.runtime.context_length, _MOST_TOKENS)
    while True:
        counts = model.count(passages, input_type, task)
        parts = [
            split_passages(text, len(text) * 2 // 3) if count > most and text[1:] else [text]
            for text, count in zip(passages, counts, strict=True)
        ]
        if sum(map(len, parts)) == len(passages):
            return passages
        passages = [part for own in parts for part in own]
