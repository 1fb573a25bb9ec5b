"""What the buttons on a message or a chat do. Each is a method, which the page calls by its name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from loadstone.errors import NotFoundError
from loadstone.shared import SharedState
from loadstone.ui.chat_view import Window
from loadstone.ui.fragments import fragment


@dataclass(frozen=True)
class Outcome:
    open: str | None = None  # a chat to show, with its settings as they are stored
    began: str = ""  # the id that a new chat has just been given
    replying: bool = False  # a reply has been started, with the settings that this tab had not saved
    window: Window | None = None
    model: str = ""  # one that has been chosen, and may still be loading
    notice: str = ""


_REPLYING = Outcome(replying=True, window=Window())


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
            return Outcome(open=self._chats.greet(id, {}))
        return Outcome(began=self._chats.greet(id, self._changes()))

    def rename(self, id: str, text: str) -> Outcome:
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

    def restore_record(self, kind: str, removal: str) -> Outcome:
        (self._shared.characters if kind == "Character" else self._shared.presets).restore(removal)
        return Outcome()

    def _at(self, chat_id: str, message_id: int) -> Outcome:
        return Outcome(open=chat_id, window=self._window_on(chat_id, message_id))

    def _window_on(self, chat_id: str, message_id: int) -> Window:
        with self._store.tree(chat_id) as tree:
            return Window.around(tree.height(message_id) or 0)


def _undo(text: str, **order: object) -> str:
    return fragment("common.undo", text=text, order=order)
