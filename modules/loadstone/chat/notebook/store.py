"""The notebook: one free text, kept with the steps that led to it."""

import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from loadstone.chat.notebook.text_merge import merge_texts
from loadstone.chat.store.database import Database
from loadstone.files import whole_text

# Each step holds the whole text, so a long one has fewer.
_FEWEST_STEPS, _MOST_STEPS, _HISTORY_CHARACTERS = 200, 2000, 32_000_000


@dataclass(frozen=True)
class Page:
    text: str
    can_undo: bool
    can_redo: bool


class Notebook:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.revision = uuid.uuid4().hex  # changes with the text, so that other tabs can follow it

    def page(self) -> Page:
        with self._database.transaction() as db:
            last = db.execute("SELECT text FROM notebook WHERE NOT undone ORDER BY id DESC LIMIT 1").fetchone()
            undone = db.execute("SELECT 1 FROM notebook WHERE undone").fetchone()
        return Page(last[0] if last else "", bool(last), bool(undone))

    def save(self, text: str, writer: str, base: str | None = None) -> None:
        """A writer's saves in a row are one step. `base` is the text that it edited: later changes to that are kept."""
        text = whole_text(text)
        with self._changing() as db:
            last = db.execute(
                "SELECT id, text, writer FROM notebook WHERE NOT undone ORDER BY id DESC LIMIT 1"
            ).fetchone()
            current = last[1] if last else ""
            if base is not None and whole_text(base) != current:
                # This writer's words lead, so that a sentence that is still being typed stays in one piece.
                text, writer = merge_texts(whole_text(base), text, current), uuid.uuid4().hex
            if text == current:
                return
            if not db.execute("DELETE FROM notebook WHERE undone").rowcount and last and last[2] == writer:
                db.execute("UPDATE notebook SET text = ? WHERE id = ?", (text, last[0]))
                return
            db.execute("INSERT INTO notebook (text, writer) VALUES (?, ?)", (text, writer))
            steps = min(max(_HISTORY_CHARACTERS // (len(text) + 1), _FEWEST_STEPS), _MOST_STEPS)
            db.execute(
                "DELETE FROM notebook WHERE id NOT IN (SELECT id FROM notebook ORDER BY id DESC LIMIT ?)", (steps,)
            )

    def undo(self) -> None:
        with self._changing() as db:
            db.execute("UPDATE notebook SET undone = 1 WHERE id = (SELECT max(id) FROM notebook WHERE NOT undone)")

    def redo(self) -> None:
        with self._changing() as db:
            db.execute("UPDATE notebook SET undone = 0 WHERE id = (SELECT min(id) FROM notebook WHERE undone)")

    @contextmanager
    def _changing(self) -> Iterator[sqlite3.Connection]:
        with self._database.transaction() as db:
            yield db
        self.revision = uuid.uuid4().hex
