"""The text of a project's documents, with the passages and vectors by which it is searched."""

import json
import time
import uuid
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from loadstone.chat.store.database import Database
from loadstone.chat.store.projects import require_project
from loadstone.errors import NotFoundError


@dataclass(frozen=True)
class Document:
    id: str
    name: str
    size: int  # of its text, in bytes
    embedder: str  # what its vectors were made with. Empty: it has none


class ProjectDocuments:
    def __init__(self, database: Database) -> None:
        self._database = database

    def listed(self, project_id: str) -> list[Document]:
        query = "SELECT id, name, size, embedder FROM project_documents WHERE project_id = ? AND deleted IS NULL"
        with self._database.transaction() as db:
            return [Document(*row) for row in db.execute(f"{query} ORDER BY name COLLATE NOCASE, name", (project_id,))]

    def add(self, project_id: str, name: str, text: str) -> bool:
        """Returns whether one of that name has been deleted to make way for it."""
        with self._database.transaction() as db:
            require_project(db, project_id)
            query = "UPDATE project_documents SET deleted = ? WHERE project_id = ? AND name = ? AND deleted IS NULL"
            replaced = db.execute(query, (time.time(), project_id, name)).rowcount
            db.execute(
                "INSERT INTO project_documents (id, project_id, name, size, text) VALUES (?, ?, ?, ?, ?)",
                (uuid.uuid4().hex, project_id, name, len(text.encode()), text),
            )
        return bool(replaced)

    def read(self, document_id: str) -> tuple[str, str]:
        """Its name and its text."""
        with self._database.transaction() as db:
            row = db.execute("SELECT name, text FROM project_documents WHERE id = ?", (document_id,)).fetchone()
        if row is None:
            raise NotFoundError("That document has been erased.")
        return row[0], row[1]

    def delete(self, document_id: str) -> None:
        with self._database.transaction() as db:
            db.execute("UPDATE project_documents SET deleted = ? WHERE id = ?", (time.time(), document_id))

    def restore(self, document_id: str) -> str:
        """In the place of any that has taken its name. Returns its project's id."""
        with self._database.transaction() as db:
            row = db.execute("SELECT project_id, name FROM project_documents WHERE id = ?", (document_id,)).fetchone()
            if row is None:
                raise NotFoundError("That document has been erased. Add its file again.")
            query = "UPDATE project_documents SET deleted = ? WHERE project_id = ? AND name = ? AND deleted IS NULL"
            db.execute(query, (time.time(), *row))
            db.execute("UPDATE project_documents SET deleted = NULL WHERE id = ?", (document_id,))
            return require_project(db, row[0]).id

    def save_passages(self, document_id: str, embedder: str, passages: list[str], vectors: NDArray[np.float32]) -> None:
        with self._database.transaction() as db:
            db.execute(
                "UPDATE project_documents SET embedder = ?, passages = ?, vectors = ? WHERE id = ?",
                (embedder, json.dumps(passages), vectors.astype("<f4").tobytes(), document_id),
            )

    def passages(self, document_id: str) -> tuple[list[str], NDArray[np.float32]]:
        """With a vector for each."""
        with self._database.transaction() as db:
            row = db.execute("SELECT passages, vectors FROM project_documents WHERE id = ?", (document_id,)).fetchone()
        if not (passages := json.loads(row[0]) if row else []):
            return [], np.zeros((0, 0), np.float32)
        return passages, np.frombuffer(row[1], "<f4").reshape(len(passages), -1)
