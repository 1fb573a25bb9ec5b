"""What the buttons on a message, a chat or a project do. Each is a method, which the page calls by its name."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from pydantic import TypeAdapter

from loadstone.chat.store.records import ChatSettings
from loadstone.chat.store.trash import restore_notebook
from loadstone.errors import NotFoundError
from loadstone.shared import SharedState
from loadstone.ui.chat_places import PROJECT, project_at, settings_at, source_of
from loadstone.ui.chat_view import Window
from loadstone.ui.fragments import fragment


@dataclass(frozen=True)
class Outcome:
    open: str | None = None  # a chat or a project to show, with its settings as they are stored
    began: str = ""  # the id that a new chat has just been given
    replying: bool = False  # a reply has been started, with the settings that this tab had not saved
    settings: ChatSettings | None = None  # for the panel to show, in the place of all that it holds
    window: Window | None = None
    model: str = ""  # one that has been chosen, and may still be loading
    notice: str = ""


_REPLYING = Outcome(replying=True, window=Window())
_SETTINGS = TypeAdapter(ChatSettings)  # for those that come back from an Undo button


class ChatActions:
    """`changes` reads the settings that this tab has not saved yet. An action that starts a reply takes them."""

    def __init__(self, shared: SharedState, chat_id: str, changes: Callable[[], dict[str, Any]]) -> None:
        self._shared = shared
        self._chats, self._store = shared.chats, shared.chats.store
        self._chat, self._changes = chat_id, changes

    def regenerate(self, id: str) -> Outcome:
        self._chats.regenerate(self._chat, self._changes(), int(id))
        return _REPLYING

    def carry_on(self, id: str, text: str | None = None) -> Outcome:
        self._chats.carry_on(self._chat, self._changes(), int(id), text)
        return _REPLYING

    def take_token(self, id: str, place: int, choice: int) -> Outcome:
        return self.carry_on(id, self._store.trace(int(id)).up_to(place, choice))

    def resend(self, id: str, text: str, removed: Sequence[int] = ()) -> Outcome:
        self._chats.resend(self._chat, self._changes(), int(id), text, removed)
        return _REPLYING

    def edit(self, id: str, text: str, removed: Sequence[int] = ()) -> Outcome:
        self._chats.edit(self._chat, int(id), text, removed)
        return Outcome()

    def version(self, id: str) -> Outcome:
        self._chats.show_version(self._chat, int(id))
        return Outcome(window=self._window_on(self._chat, int(id)))

    def choose(self, id: str) -> Outcome:
        return Outcome(open=self._chat, model=self._chats.choose(self._chat, int(id)))

    def branch(self, id: str) -> Outcome:
        return Outcome(open=self._store.branch(self._chat, int(id)))

    def delete_message(self, id: str) -> Outcome:
        alone = self._chats.delete_message(self._chat, int(id))
        text = "The message was deleted." if alone else "That version was deleted, with all that followed it."
        return Outcome(notice=_undo(text, do="restore_message", chat=self._chat, id=id))

    def restore_message(self, chat: str, id: str) -> Outcome:
        self._chats.restore_message(chat, int(id))
        return self._at(chat, int(id))

    def find(self, chat: str, id: str) -> Outcome:
        """Opens a chat at a message that a search has found. Another branch is shown only if this one lacks it."""
        with self._store.tree(chat) as tree:
            shown = tree.shown_copy(int(id))
        if shown is None:
            self._chats.show_version(chat, int(id))
        return self._at(chat, shown or int(id))

    def greet(self, id: str) -> Outcome:
        if self._chat:
            return Outcome(open=self._chats.greet(id, asdict(self._store.defaults())))
        return Outcome(began=self._chats.greet(id, self._changes()))

    def rename_chat(self, id: str, text: str) -> Outcome:
        self._store.rename(id, text)
        return Outcome()

    def pin(self, id: str, pinned: bool) -> Outcome:
        self._store.pin(id, pinned)
        return Outcome()

    def delete_chat(self, id: str) -> Outcome:
        if (chat := self._store.find(id)) is None:
            raise NotFoundError("That chat has been deleted already.")
        self._chats.delete(id)
        notice = _undo(f"“{chat.title}” was deleted.", do="restore_chat", id=id)
        return Outcome(open="" if id == self._chat else None, notice=notice)

    def restore_chat(self, id: str) -> Outcome:
        self._store.restore(id)
        return Outcome(open=id)

    def create_project(self, text: str, chat: str | None = None) -> Outcome:
        """With `chat`, for that chat to move into."""
        project = self._store.projects.create(text)
        return self.move_chat(chat, project.id) if chat else Outcome(open=PROJECT + project.id)

    def rename_project(self, id: str, text: str) -> Outcome:
        self._store.projects.rename(id, text)
        return Outcome(open=self._if_open(id))

    def delete_project(self, id: str) -> Outcome:
        name, reopened = self._store.projects.get(id).name, self._if_open(id)
        self._store.projects.delete(id)
        notice = _undo(f"The project “{name}” was deleted. Its chats have been kept.", do="restore_project", id=id)
        return Outcome(open=reopened, notice=notice)

    def restore_project(self, id: str) -> Outcome:
        self._store.projects.restore(id)
        return Outcome(open=PROJECT + id)

    def delete_document(self, id: str, name: str) -> Outcome:
        self._store.documents.delete(id)
        return Outcome(notice=_undo(f"“{name}” was deleted.", do="restore_document", id=id))

    def restore_document(self, id: str) -> Outcome:
        return Outcome(open=PROJECT + self._store.documents.restore(id))

    def move_chat(self, id: str, project: str | None) -> Outcome:
        if (chat := self._store.find(id)) is None:
            raise NotFoundError("That chat has been deleted.")
        if chat.project_id == project:
            return Outcome()
        was = asdict(chat.settings)
        self._store.projects.move(id, project)
        done = f"moved to “{self._store.projects.get(project).name}”" if project else "taken out of its project"
        notice = _undo(f"“{chat.title}” was {done}.", do="move_back", id=id, project=chat.project_id, settings=was)
        return Outcome(open=id if id == self._chat else None, notice=notice)

    def move_back(self, id: str, project: str | None, settings: dict[str, Any]) -> Outcome:
        """Another move would give it the defaults, which it may never have had."""
        self._store.projects.move(id, project)
        self._store.change_settings(id, asdict(_SETTINGS.validate_python(settings)))
        return Outcome(open=id if id == self._chat else None)

    def keep_as_defaults(self) -> Outcome:
        return self._new_defaults(self._settings(), "New chats will start with these settings.")

    def forget_defaults(self) -> Outcome:
        outcome = self._new_defaults(ChatSettings(), "New chats will start with no settings of yours.")
        return outcome if self._chat else replace(outcome, settings=ChatSettings())

    def restore_defaults(self, settings: dict[str, Any]) -> Outcome:
        self._store.set_defaults(_SETTINGS.validate_python(settings))
        return Outcome(settings=self._settings())

    def reset_settings(self) -> Outcome:
        """To its project's, or to the defaults. The character stays."""
        old, (_, source) = self._settings(), source_of(self._store, self._chat)
        outcome = self.set_settings(asdict(replace(source, character=old.character)))
        return replace(outcome, notice=_undo("The settings were reset.", do="set_settings", settings=asdict(old)))

    def set_settings(self, settings: dict[str, Any]) -> Outcome:
        new = _SETTINGS.validate_python(settings)
        if self._chat:
            self._store.change_settings(self._chat, asdict(new))
        return Outcome(settings=new)

    def restore_notebook(self, id: str) -> Outcome:
        restore_notebook(self._store.database, id)
        return Outcome(notice=fragment("common.remark", text="The notebook is back in the Notebook tab."))

    def restore_record(self, kind: str, removal: str) -> Outcome:
        (self._shared.characters if kind == "Character" else self._shared.presets).restore(removal)
        return Outcome()

    def _settings(self) -> ChatSettings:
        """As the panel shows them."""
        return replace(settings_at(self._store, self._chat) if self._chat else ChatSettings(), **self._changes())

    def _new_defaults(self, settings: ChatSettings, said: str) -> Outcome:
        old, shown = self._store.defaults(), self._settings()
        self._store.set_defaults(settings)
        notice = _undo(said, do="restore_defaults", settings=asdict(old))
        return replace(self.set_settings(asdict(shown)), notice=notice)

    def _if_open(self, project_id: str) -> str | None:
        """What is open, if it is that project or a chat of it. Its settings name the project."""
        chat = self._store.find(self._chat)
        return self._chat if project_id == (chat.project_id if chat else project_at(self._chat)) else None

    def _at(self, chat_id: str, message_id: int) -> Outcome:
        return Outcome(open=chat_id, window=self._window_on(chat_id, message_id))

    def _window_on(self, chat_id: str, message_id: int) -> Window:
        with self._store.tree(chat_id) as tree:
            return Window.around(tree.height(message_id) or 0)


def _undo(text: str, **order: object) -> str:
    return fragment("common.undo", text=text, order=order)
