"""The notebook: one free text, kept with the steps that led to it."""

from dataclasses import dataclass

from loadstone.chat.database import Database
from loadstone.files import whole_text

_MOST_STEPS = 200


@dataclass(frozen=True)
class Page:
    text: str
    can_undo: bool
    can_redo: bool


class Notebook:
    def __init__(self, database: Database) -> None:
        self._database = database

    def page(self) -> Page:
        with self._database.transaction() as db:
            last = db.execute("SELECT text FROM notebook WHERE NOT undone ORDER BY id DESC LIMIT 1").fetchone()
            undone = db.execute("SELECT 1 FROM notebook WHERE undone").fetchone()
        return Page(last[0] if last else "", bool(last), bool(undone))

    def save(self, text: str, writer: str) -> None:
        """Another writer starts another step, so what one tab writes over, Undo brings back."""
        text = whole_text(text)
        with self._database.transaction() as db:
            last = db.execute(
                "SELECT id, text, writer FROM notebook WHERE NOT undone ORDER BY id DESC LIMIT 1"
            ).fetchone()
            if text == (last[1] if last else ""):
                return
            if not db.execute("DELETE FROM notebook WHERE undone").rowcount and last and last[2] == writer:
                db.execute("UPDATE notebook SET text = ? WHERE id = ?", (text, last[0]))
                return
            db.execute("INSERT INTO notebook (text, writer) VALUES (?, ?)", (text, writer))
            db.execute(
                "DELETE FROM notebook WHERE id NOT IN (SELECT id FROM notebook ORDER BY id DESC LIMIT ?)",
                (_MOST_STEPS,),
            )

    def undo(self) -> None:
        with self._database.transaction() as db:
            db.execute("UPDATE notebook SET undone = 1 WHERE id = (SELECT max(id) FROM notebook WHERE NOT undone)")

    def redo(self) -> None:
        with self._database.transaction() as db:
            db.execute("UPDATE notebook SET undone = 0 WHERE id = (SELECT min(id) FROM notebook WHERE undone)")
