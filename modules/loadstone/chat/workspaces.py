"""Each person's chats and notebook. They are in a database of their own, so no query can reach another's."""

import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from loadstone.chat.conversations import Conversations
from loadstone.chat.notebook.writer import FreeText
from loadstone.chat.read_ahead import ReadAhead
from loadstone.chat.store.chats import ChatStore
from loadstone.chat.store.recovery import open_mended
from loadstone.files import safe_file_name, writing_to
from loadstone.people import Person, acting
from loadstone.settings import Settings


@dataclass
class Workspace:
    chats: Conversations
    free_text: FreeText
    read_ahead: ReadAhead
    notice: str = ""  # what was done about a damaged database


class Workspaces:
    def __init__(self, settings: Settings, new_workspace: Callable[[ChatStore], Workspace]) -> None:
        self._settings, self._new_workspace = settings, new_workspace
        self._workspaces: dict[Person, Workspace] = {}
        self._by_path: dict[Path, Workspace] = {}
        self._opening = threading.Lock()
        self.own()

    def own(self) -> Workspace:
        """The workspace of the person who is acting, opened at its first use."""
        if (workspace := self._workspaces.get(person := acting())) is None:
            with self._opening:
                if (path := self._path(person)) not in self._by_path:
                    self._by_path[path] = self._open(path)
                workspace = self._workspaces[person] = self._by_path[path]
        return workspace

    def stop(self) -> None:
        """Ends what is being written."""
        for workspace in [*self._by_path.values()]:
            workspace.chats.close()
            workspace.free_text.close()

    def close(self) -> None:
        for workspace in [*self._by_path.values()]:
            workspace.chats.store.close()

    def close_of(self, user: str) -> None:
        """For one who has been removed. Their replies end, and their file may then be moved."""
        with self._opening:
            workspace = self._by_path.pop(own_database(self._settings.data_dir, user), None)
            self._workspaces = {person: one for person, one in self._workspaces.items() if one is not workspace}
        if workspace:
            workspace.chats.close()
            workspace.free_text.close()
            workspace.chats.store.close()

    def _path(self, person: Person) -> Path:
        data_dir = self._settings.data_dir
        return main_database(data_dir) if person.is_default_owner else own_database(data_dir, person.name)

    def _open(self, path: Path) -> Workspace:
        with writing_to(path.parent, "--data-dir"):
            path.parent.mkdir(exist_ok=True)
            if not self._settings.serves:
                return self._new_workspace(ChatStore(path))
            store, notice = open_mended(path)
        workspace = self._new_workspace(store)
        workspace.notice = notice
        return workspace


def main_database(data_dir: Path) -> Path:
    """The one that is used when there is no sign-in."""
    return data_dir / "chats.db"


def own_database(data_dir: Path, user: str) -> Path:
    digest = hashlib.sha256(user.encode()).hexdigest()[:12]  # names may differ in case alone
    return data_dir / "people" / f"{safe_file_name(user or 'key')[:40]}-{digest}.db"
