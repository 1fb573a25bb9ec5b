"""Each person's chats and notebook. They are in a database of their own, so no query can reach another's."""

import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from loadstone.chat.conversations import Conversations
from loadstone.chat.notebook.writer import FreeText
from loadstone.chat.store.chats import ChatStore
from loadstone.chat.store.recovery import open_mended
from loadstone.files import safe_file_name, writing_to
from loadstone.people import Person, acting
from loadstone.settings import Settings


@dataclass
class Desk:
    chats: Conversations
    free_text: FreeText
    notice: str = ""  # what was done about a damaged database


class Desks:
    def __init__(self, settings: Settings, furnish: Callable[[ChatStore], Desk]) -> None:
        self._settings, self._furnish = settings, furnish
        self._desks: dict[Person, Desk] = {}
        self._by_path: dict[Path, Desk] = {}
        self._opening = threading.Lock()
        self.own()

    def own(self) -> Desk:
        """That of the person who is acting."""
        if (person := acting()) not in self._desks:
            with self._opening:
                if (path := self._path(person)) not in self._by_path:
                    self._by_path[path] = self._open(path)
                self._desks[person] = self._by_path[path]
        return self._desks[person]

    def stop(self) -> None:
        """Ends what is being written."""
        for desk in [*self._by_path.values()]:
            desk.chats.close()
            desk.free_text.close()

    def close(self) -> None:
        for desk in [*self._by_path.values()]:
            desk.chats.store.close()

    def _path(self, person: Person) -> Path:
        data_dir = self._settings.data_dir
        return main_database(data_dir) if person.has_main_desk else own_database(data_dir, person.name)

    def _open(self, path: Path) -> Desk:
        with writing_to(path.parent, "--data-dir"):
            path.parent.mkdir(exist_ok=True)
            if not self._settings.serves:
                return self._furnish(ChatStore(path))
            store, notice = open_mended(path)
        desk = self._furnish(store)
        desk.notice = notice
        return desk


def main_database(data_dir: Path) -> Path:
    """The one that is used when there is no sign-in."""
    return data_dir / "chats.db"


def own_database(data_dir: Path, user: str) -> Path:
    digest = hashlib.sha256(user.encode()).hexdigest()[:12]  # names may differ in case alone
    return data_dir / "people" / f"{safe_file_name(user or 'key')[:40]}-{digest}.db"
