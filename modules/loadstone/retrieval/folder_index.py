"""The passages and vectors of the files in some folders. A file is read again only when it has changed."""

import hashlib
import json
import logging
import os
import threading
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from loadstone.errors import BadFileError, CancelledError, LoadstoneError
from loadstone.files import read_bytes, whole_text, writing_to, written_aside
from loadstone.message import Message
from loadstone.models.manager import ModelManager
from loadstone.retrieval.embedder import Embedder, taking
from loadstone.retrieval.fitting import fit_passages
from loadstone.retrieval.passages import Embedded, Passage, nearest
from loadstone.retrieval.quoting import unquoted
from loadstone.settings import Limits, limit_hint
from loadstone.tasks import Task
from loadstone.units import format_bytes

log = logging.getLogger(__name__)

# From a file's name and bytes to its text, and a remark on anything that is left out.
ReadDocument = Callable[[str, bytes, Limits], tuple[str, str]]

_CACHE_VERSION = 2


@dataclass(frozen=True)
class Document:
    name: str
    path: Path
    size: int
    embedded: Embedded | None = None
    remark: str = ""  # on what is left out of it. If it has not been embedded, why it could not be read

    @property
    def is_unreadable(self) -> bool:
        return bool(self.remark and not self.embedded)


class _GivingWay(threading.Event):
    """Also set while a switch waits for a model. Whoever holds that model must not wait for the switch in turn."""

    def __init__(self, manager: ModelManager, held: str | None) -> None:
        super().__init__()
        self._manager, self._held = manager, held

    def is_set(self) -> bool:
        return super().is_set() or bool(self._held and self._manager.is_wanted_back(self._held))


class FolderIndex:
    """`held`, in its methods, names a model on which the caller has a lease."""

    def __init__(
        self,
        manager: ModelManager,
        embedder: Embedder,
        read: ReadDocument,
        limits: Limits,
        folders: Sequence[Path],
        cache: Path,
    ) -> None:
        self._manager, self._embedder, self._read, self._folders, self._cache = manager, embedder, read, folders, cache
        self._limits = limits
        self._known: dict[str, Document] = {}  # by key. It is replaced whole, so only writers take the lock
        self._lock = threading.Lock()

    @property
    def has_passages(self) -> bool:
        return any(one.embedded for one in self._known.values())

    def documents(self) -> list[Document]:
        """Every file, at once. One that is still to be read has neither passages nor a remark."""
        return [self._known.get(key) or self._cached(key, one) or one for key, one in self._listing().items()]

    def refresh(self, held: str | None = None) -> list[Document]:
        """Reads what is new or has changed, and returns that."""
        waiting = self._waiting(held)
        with taking(self._lock, waiting):
            fresh = []
            if self._take_stock():
                self._embedder.provide(waiting)
                with self._manager.aside("Reading the documents", waiting.cancelled) as task:
                    for number, (key, document) in enumerate((due := self._take_stock()).items(), 1):
                        task.report(f"File {number:,} of {len(due):,}")  # no names, as this is no private place
                        fresh.append(self._embedded(key, document, task))
                        self._known = {**self._known, key: fresh[-1]}
            return fresh

    def search(self, question: str, most: int, least_similarity: float, held: str | None = None) -> list[Passage]:
        """In what has been read."""
        readable = [(one.name, one.embedded) for one in self._known.values() if one.embedded]
        if not (readable and question.strip()):
            return []
        query = self._embedder.embed_query(question, self._waiting(held))
        return nearest(query, readable, most=most, least_similarity=least_similarity)

    def look_up(
        self, messages: Sequence[Message], model_name: str, most: int, least_similarity: float
    ) -> tuple[list[Passage], list[str]]:
        """The passages for the last message that fit that model's context, and why any new file could not be read."""
        try:
            unread = [one.remark for one in self.refresh(model_name) if one.is_unreadable]
            found = self.search(unquoted(messages[-1].content), most, least_similarity, model_name)
        except CancelledError:
            raise LoadstoneError(
                "The documents were not searched: reading them was stopped, or their model and this one could not be "
                "in memory together."
            ) from None
        if (model := self._manager.find(model_name)) is None or not found:
            return found, unread
        return fit_passages(found, model, messages), unread

    def forget_deleted(self) -> None:
        with taking(self._lock, self._waiting(None)):
            self._take_stock()

    def _waiting(self, held: str | None) -> Task:
        task = Task("Searching the documents")
        task.cancelled = _GivingWay(self._manager, held)
        return task

    def _take_stock(self) -> dict[str, Document]:
        """Returns the files that are still to be read."""
        listing = self._listing()
        found = {key: self._known.get(key) or self._cached(key, one) for key, one in listing.items()}
        self._known = {key: one for key, one in found.items() if one}
        for path in self._cache.glob("*.npz"):
            if path.stem not in listing:  # the text of a deleted file must not linger
                path.unlink(missing_ok=True)
        return {key: one for key, one in listing.items() if key not in self._known}

    def _listing(self) -> dict[str, Document]:
        found, model = {}, self._embedder.name
        for folder in self._folders:
            for parent, folders, files in os.walk(folder):
                folders[:] = sorted(name for name in folders if not name.startswith("."))
                for path in (Path(parent, name) for name in sorted(files) if not name.startswith((".", "~$"))):
                    with suppress(OSError):
                        stat = path.stat()
                        identity = _CACHE_VERSION, model, str(path), stat.st_size, stat.st_mtime_ns
                        if path.is_file():
                            key = hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]
                            found[key] = Document(whole_text(path.relative_to(folder).as_posix()), path, stat.st_size)
        return found

    def _cached(self, key: str, document: Document) -> Document | None:
        errors = OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile
        with suppress(*errors), np.load(self._cache / f"{key}.npz") as stored:
            passages, remark = json.loads(stored["texts"].tobytes())
            return replace(document, embedded=Embedded(passages, stored["vectors"]), remark=remark)
        return None

    def _embedded(self, key: str, document: Document, task: Task) -> Document:
        try:
            if document.size > self._limits.upload_bytes:
                most = format_bytes(self._limits.upload_bytes)
                raise BadFileError(f"{document.name} is larger than {most}. {limit_hint('upload_bytes')}")
            text, remark = self._read(document.name, read_bytes(document.path), self._limits)
        except BadFileError as error:
            log.warning("Left out of the documents: %s", error)
            return replace(document, remark=whole_text(str(error)))
        embedded = self._embedder.embed_document(text, task)
        texts = np.frombuffer(json.dumps([embedded.passages, remark]).encode(), np.uint8)
        with (
            writing_to(self._cache, "--data-dir"),
            written_aside(self._cache / f"{key}.npz") as aside,
            aside.open("wb") as file,
        ):
            np.savez(file, texts=texts, vectors=embedded.vectors)
        return replace(document, embedded=embedded, remark=remark)
