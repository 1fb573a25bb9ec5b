"""A person's notebooks: free texts, each kept with the steps that led to it."""

import sqlite3
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from loadstone.chat.notebook.text_merge import merge_texts
from loadstone.chat.store.database import Database
from loadstone.chat.store.titles import title_of
from loadstone.errors import LoadstoneError
from loadstone.files import whole_text

# Each step holds the whole text, so a long one has fewer.
_FEWEST_STEPS, _MOST_STEPS, _HISTORY_CHARACTERS = 200, 2000, 32_000_000
_LONGEST_TITLE = 200
_LAST_STEP = "FROM notebook WHERE notebook_id = {} AND undone = 0 ORDER BY id DESC LIMIT 1"


@dataclass(frozen=True)
class Page:
    text: str
    can_undo: bool
    can_redo: bool


class Notebooks:
    """Where an id is left out, it is that of the one that was last written in."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.revision = uuid.uuid4().hex  # changes with any text or title, so that other tabs can follow

    def titles(self) -> dict[str, str]:
        """By id, the newest first. One that has not been named goes by its first line."""
        query = f"""
            SELECT id, title, (SELECT substr(text, 1, 1000) {_LAST_STEP.format("notebooks.id")})
            FROM notebooks WHERE deleted IS NULL ORDER BY created DESC
        """
        with self._database.transaction() as db:
            rows = db.execute(query).fetchall()
        return {key: title or title_of((text or "").strip().partition("\n")[0]) for key, title, text in rows}

    def find(self, notebook_id: str = "") -> str:
        """That id, unless its notebook has been deleted. There is always one to write in."""
        query = "SELECT id FROM notebooks WHERE deleted IS NULL ORDER BY id = ? DESC, updated DESC LIMIT 1"
        with self._database.transaction() as db:
            found = db.execute(query, (notebook_id,)).fetchone()
            return str(found[0]) if found else _touch(db, uuid.uuid4().hex)

    def create(self) -> str:
        with self._changing() as db:
            return _touch(db, uuid.uuid4().hex)

    def rename(self, notebook_id: str, title: str) -> None:
        if not 0 < len(title := " ".join(whole_text(title).split())) <= _LONGEST_TITLE:
            raise LoadstoneError(f"A title needs from 1 to {_LONGEST_TITLE} characters.")
        with self._changing() as db:
            db.execute("UPDATE notebooks SET title = ? WHERE id = ?", (title, notebook_id))

    def delete(self, notebook_id: str) -> bool:
        """Returns whether it can be restored. One that was never written in is erased at once."""
        title = self.titles().get(notebook_id)
        with self._changing() as db:
            unused = "id = ?1 AND NOT EXISTS (SELECT 1 FROM notebook WHERE notebook_id = ?1)"
            db.execute(f"DELETE FROM notebooks WHERE {unused}", (notebook_id,))
            query = "UPDATE notebooks SET title = ?, deleted = ? WHERE id = ? AND deleted IS NULL"
            return bool(db.execute(query, (title, time.time(), notebook_id)).rowcount)

    def restore(self, notebook_id: str) -> None:
        with self._changing() as db:
            db.execute("UPDATE notebooks SET deleted = NULL WHERE id = ?", (notebook_id,))

    def page(self, notebook_id: str = "") -> Page:
        key = (notebook_id or self.find(),)
        with self._database.transaction() as db:
            last = db.execute(f"SELECT text {_LAST_STEP.format('?')}", key).fetchone()
            undone = db.execute("SELECT 1 FROM notebook WHERE notebook_id = ? AND undone = 1", key).fetchone()
        return Page(last[0] if last else "", bool(last), bool(undone))

    def save(self, text: str, writer: str, base: str | None = None, notebook_id: str = "") -> None:
        """A writer's saves in a row are one step. `base` is the text that it edited: later changes to that are kept.

        A notebook that another tab has deleted comes back, so that nothing typed is lost.
        """
        text, key = whole_text(text), notebook_id or self.find()
        with self._changing() as db:
            last = db.execute(f"SELECT id, text, writer {_LAST_STEP.format('?')}", (key,)).fetchone()
            current = last[1] if last else ""
            if last and base is not None and whole_text(base) != current:
                # This writer's words lead, so that a sentence that is still being typed stays in one piece.
                text, writer = merge_texts(whole_text(base), text, current), uuid.uuid4().hex
            if text == current:
                return
            _touch(db, key)
            had_undone = db.execute("DELETE FROM notebook WHERE notebook_id = ? AND undone = 1", (key,)).rowcount
            if not had_undone and last and last[2] == writer:
                db.execute("UPDATE notebook SET text = ? WHERE id = ?", (text, last[0]))
                return
            db.execute("INSERT INTO notebook (notebook_id, text, writer) VALUES (?, ?, ?)", (key, text, writer))
            steps = min(max(_HISTORY_CHARACTERS // (len(text) + 1), _FEWEST_STEPS), _MOST_STEPS)
            oldest = "SELECT id FROM notebook WHERE notebook_id = ? ORDER BY id DESC LIMIT -1 OFFSET ?"
            db.execute(f"DELETE FROM notebook WHERE id IN ({oldest})", (key, steps))

    def undo(self, notebook_id: str = "") -> None:
        key = notebook_id or self.find()
        with self._changing() as db:
            db.execute(f"UPDATE notebook SET undone = 1 WHERE id = (SELECT id {_LAST_STEP.format('?')})", (key,))

    def redo(self, notebook_id: str = "") -> None:
        key, first = notebook_id or self.find(), "SELECT min(id) FROM notebook WHERE notebook_id = ? AND undone = 1"
        with self._changing() as db:
            db.execute(f"UPDATE notebook SET undone = 0 WHERE id = ({first})", (key,))

    @contextmanager
    def _changing(self) -> Iterator[sqlite3.Connection]:
        with self._database.transaction() as db:
            yield db
        self.revision = uuid.uuid4().hex


def _touch(db: sqlite3.Connection, notebook_id: str) -> str:
    db.execute(
        "INSERT INTO notebooks (id, title, created, updated) VALUES (?1, '', ?2, ?2) "
        "ON CONFLICT (id) DO UPDATE SET updated = ?2, deleted = NULL",
        (notebook_id, time.time()),
    )
    return notebook_id
