"""Projects: folders of chats, each with settings that its chats follow."""

import json
import sqlite3
import time
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from loadstone.chat.store.database import Database
from loadstone.chat.store.inheritance import inherited, read_defaults
from loadstone.chat.store.records import ChatSettings
from loadstone.chat.store.titles import typed_title
from loadstone.chat.store.tree import Tree
from loadstone.errors import NotFoundError


@dataclass(frozen=True)
class Project:
    id: str
    name: str
    settings: ChatSettings


class Projects:
    def __init__(self, database: Database) -> None:
        self._database = database

    def names(self) -> dict[str, str]:
        """By id, in alphabetical order."""
        with self._database.transaction() as db:
            rows = db.execute("SELECT id, name FROM projects WHERE deleted IS NULL ORDER BY created").fetchall()
        return dict(sorted(rows, key=lambda row: row[1].casefold()))

    def find(self, project_id: str | None) -> Project | None:
        with self._database.transaction() as db:
            return _find(db, project_id)

    def get(self, project_id: str) -> Project:
        with self._database.transaction() as db:
            return require_project(db, project_id)

    def create(self, name: str) -> Project:
        """It starts with the defaults for new chats."""
        with self._database.transaction() as db:
            project = Project(uuid.uuid4().hex, typed_title(name), read_defaults(db))
            db.execute(
                "INSERT INTO projects (id, name, settings, created) VALUES (?, ?, ?, ?)",
                (project.id, project.name, json.dumps(asdict(project.settings)), time.time()),
            )
        return project

    def rename(self, project_id: str, name: str) -> None:
        with self._database.transaction() as db:
            require_project(db, project_id)
            db.execute("UPDATE projects SET name = ? WHERE id = ?", (typed_title(name), project_id))

    def change_settings(self, project_id: str, changes: Mapping[str, Any]) -> None:
        """Its chats change too, but for any that has a value of its own for that setting."""
        with self._database.transaction() as db:
            old = require_project(db, project_id).settings
            if (new := replace(old, **changes)) == old:
                return
            db.execute("UPDATE projects SET settings = ? WHERE id = ?", (json.dumps(asdict(new)), project_id))
            # Most of a project's chats have the very same settings.
            stored = db.execute("SELECT DISTINCT settings FROM chats WHERE project_id = ?", (project_id,)).fetchall()
            updated = {text: _inherited(text, [old], new) for (text,) in stored}
            chats = db.execute("SELECT id, settings FROM chats WHERE project_id = ?", (project_id,)).fetchall()
            db.executemany("UPDATE chats SET settings = ? WHERE id = ?", [(updated[text], at) for at, text in chats])

    def move(self, chat_id: str, project_id: str | None) -> None:
        """Into a project, or with None out of any. The chat keeps the settings that were changed in it."""
        with self._database.transaction() as db:
            Tree(db, chat_id)  # raises if it has been deleted
            old_id, settings = db.execute("SELECT project_id, settings FROM chats WHERE id = ?", (chat_id,)).fetchone()
            if old_id == project_id:
                return
            defaults = read_defaults(db)
            old_sources = [old.settings] if (old := _find(db, old_id)) else [defaults, ChatSettings()]
            source = require_project(db, project_id).settings if project_id else defaults
            db.execute(
                "UPDATE chats SET project_id = ?, settings = ? WHERE id = ?",
                (project_id, _inherited(settings, old_sources, source), chat_id),
            )

    def delete(self, project_id: str) -> None:
        """Its chats stay, outside any project, with their settings as they are."""
        with self._database.transaction() as db:
            require_project(db, project_id)
            db.execute(
                "UPDATE projects SET deleted = ?2, "
                "former_chats = (SELECT json_group_array(id) FROM chats WHERE project_id = ?1) WHERE id = ?1",
                (project_id, time.time()),
            )
            db.execute("UPDATE chats SET project_id = NULL WHERE project_id = ?", (project_id,))

    def restore(self, project_id: str) -> None:
        """With those of its chats that have joined no other project meanwhile."""
        with self._database.transaction() as db:
            db.execute(
                "UPDATE chats SET project_id = ?1 WHERE project_id IS NULL "
                "AND id IN (SELECT value FROM projects p, json_each(former_chats) WHERE p.id = ?1)",
                (project_id,),
            )
            query = "UPDATE projects SET deleted = NULL, former_chats = '[]' WHERE id = ?"
            if not db.execute(query, (project_id,)).rowcount:
                raise NotFoundError("That project has been erased, and cannot be brought back.")


def require_project(db: sqlite3.Connection, project_id: str) -> Project:
    if (project := _find(db, project_id)) is None:
        raise NotFoundError("That project has been deleted. Restore it from Recently deleted, or start a new chat.")
    return project


def _find(db: sqlite3.Connection, project_id: str | None) -> Project | None:
    query = "SELECT id, name, settings FROM projects WHERE id = ? AND deleted IS NULL"
    row = db.execute(query, (project_id,)).fetchone()
    return Project(row[0], row[1], ChatSettings(**json.loads(row[2]))) if row else None


def _inherited(stored: str, old_sources: list[ChatSettings], source: ChatSettings) -> str:
    return json.dumps(asdict(inherited(ChatSettings(**json.loads(stored)), old_sources, source)))
