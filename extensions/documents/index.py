"""The folder's passages and their vectors. A file is read again only when it has changed."""

import hashlib
import json
import logging
import os
import threading
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from loadstone.extension import Refusal

log = logging.getLogger("loadstone.extensions")

Embedded = tuple[list[str], NDArray[np.float32]]  # passages, and a unit vector for each
CACHE_VERSION = 1


@dataclass(frozen=True)
class Passage:
    file: str
    text: str
    similarity: float


class Index:
    def __init__(
        self, folder: Path, cache: Path, model: str, read: Callable[[Path], str], embed: Callable[[str], Embedded]
    ) -> None:
        self._folder, self._cache, self._model, self._read, self._embed = folder, cache, model, read, embed
        self._files: dict[str, tuple[str, Embedded | str]] = {}  # by key: its name, and its passages or its fault
        self._lock = threading.Lock()

    def nearest(self, question: str, most: int, least_similarity: float) -> list[Passage]:
        self.refresh()
        readable = [(name, found) for name, found in self._files.values() if not isinstance(found, str)]
        if not readable:
            raise Refusal(f"There is nothing to look up yet. Put text, PDF or .docx files in {self._folder}.")
        if not len(asked := self._embed(question)[1]):
            return []
        passages = [
            Passage(name, text, float(similarity))
            for name, (texts, vectors) in readable
            for text, similarity in zip(texts, vectors @ asked[-1], strict=True)  # a long message ends in its question
            if similarity >= least_similarity
        ]
        return sorted(passages, key=lambda passage: -passage.similarity)[:most]

    def refresh(self) -> None:
        if not self._folder.is_dir():
            raise Refusal(f"There is no folder {self._folder}. Correct documents-folder in the settings file.")
        with self._lock:
            self._files = {
                key: self._files.get(key) or (name, self._passages(self._folder / name, key))
                for key, name in self._listing().items()
            }
            for path in self._cache.glob("*.npz"):
                if path.stem not in self._files:  # the text of a deleted file must not linger
                    path.unlink(missing_ok=True)

    def summary(self) -> str:
        outcomes = [found for _, found in self._files.values()]
        counts = [len(found[0]) for found in outcomes if not isinstance(found, str)]
        read = f"Files: {len(counts):,}. Passages: {sum(counts):,}." if outcomes else "Nothing has been read yet."
        return "\n".join([str(self._folder), read, *(f"Left out: {one}" for one in outcomes if isinstance(one, str))])

    def _listing(self) -> dict[str, str]:
        names = {}
        for parent, folders, files in os.walk(self._folder):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for path in (Path(parent, name) for name in sorted(files) if not name.startswith((".", "~$"))):
                with suppress(OSError):
                    identity = CACHE_VERSION, self._model, str(path), path.stat().st_size, path.stat().st_mtime_ns
                    if path.is_file():
                        key = hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]
                        names[key] = path.relative_to(self._folder).as_posix()
        return names

    def _passages(self, path: Path, key: str) -> Embedded | str:
        cached = self._cache / f"{key}.npz"
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(cached) as stored:
            return json.loads(stored["texts"].tobytes()), stored["vectors"]
        try:
            text = self._read(path)
        except Refusal as refusal:
            log.warning("Left out of the documents: %s", refusal)
            return str(refusal)
        texts, vectors = self._embed(text)
        self._cache.mkdir(parents=True, exist_ok=True)
        np.savez(cached, texts=np.frombuffer(json.dumps(texts).encode(), np.uint8), vectors=vectors)
        return texts, vectors
