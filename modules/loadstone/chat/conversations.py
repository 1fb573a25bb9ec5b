"""What a person does in a chat: send, regenerate, stop, delete."""

import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from loadstone.chat.prompts import Prompter
from loadstone.chat.records import ChatSettings, Message
from loadstone.chat.reply import Reply, base_request
from loadstone.chat.store import ChatStore
from loadstone.errors import BusyError, LoadstoneError, NoModelError
from loadstone.loaders.manager import ModelManager


class Conversations:
    """Whatever can be refused is refused before anything is stored, so that the draft stays with its writer."""

    def __init__(self, store: ChatStore, models: ModelManager, prompter: Prompter) -> None:
        self.store = store
        self._models, self._prompter = models, prompter
        self._replies: dict[str, Reply] = {}  # by chat
        self._lock = threading.Lock()  # so that two tabs cannot start two replies in one chat

    def send(self, chat_id: str | None, text: str, changes: Mapping[str, Any]) -> str:
        """Add a message, to a new chat if none is given, and start the reply. Returns the chat's id."""
        if not text.strip():
            raise LoadstoneError("Write a message first.")
        with self._lock:
            settings = self._checked(chat_id, changes)
            chat_id = chat_id or self.store.create(text, settings).id
            self.store.change_settings(chat_id, changes)
            self._start(chat_id, self.store.add_exchange(chat_id, text), settings)
        return chat_id

    def regenerate(self, chat_id: str, changes: Mapping[str, Any]) -> None:
        with self._lock:
            settings = self._checked(chat_id, changes)
            thread = self.store.thread(chat_id)
            if not thread:
                raise LoadstoneError("There is no reply to write again. Send a message first.")
            self.store.change_settings(chat_id, changes)
            self._start(chat_id, self.store.add_version(thread[-1]), settings)

    def show_version(self, chat_id: str, message_id: int) -> None:
        with self._lock:
            self._require_idle(chat_id)
            self.store.show_branch(chat_id, message_id)

    def stop(self, chat_id: str) -> None:
        if reply := self._replies.get(chat_id):
            reply.stop()

    def delete(self, chat_id: str) -> None:
        with self._lock:
            self.stop(chat_id)
            self._replies.pop(chat_id, None)
            self.store.delete(chat_id)

    def reply_in(self, chat_id: str) -> Reply | None:
        """The chat's reply that is being written, or that could not be saved."""
        return self._replies.get(chat_id)

    def as_it_stands(self, message: Message) -> Message:
        """A stored message, brought up to date if it is being written."""
        if message.status != "streaming":
            return message
        reply = self._replies.get(message.chat_id)
        if reply and reply.id == message.id:
            return replace(message, status=reply.status, content=reply.text, details=reply.details)
        stored = self.store.message(message.id) or message  # it may have ended since it was read
        return replace(stored, status="interrupted") if stored.status == "streaming" else stored

    def close(self) -> None:
        for reply in list(self._replies.values()):
            reply.stop()
            reply.ended.wait(2)

    def _checked(self, chat_id: str | None, changes: Mapping[str, Any]) -> ChatSettings:
        if chat_id:
            self._require_idle(chat_id)
        settings = replace(self.store.change_settings(chat_id, {}) if chat_id else ChatSettings(), **changes)
        if not self._models.loading:
            if (model := self._models.current) is None:
                raise NoModelError("No model is loaded. Choose one at the top, or add one in the Models tab.")
            base = base_request(model, self._prompter, settings)
            if model.route.runtime == "remote":
                model.check(base)
        return settings

    def _require_idle(self, chat_id: str) -> None:
        if (reply := self._replies.get(chat_id)) and not reply.ended.is_set():
            raise BusyError("A reply is still being written in this chat. Wait for it, or press Stop.")

    def _start(self, chat_id: str, message_id: int, settings: ChatSettings) -> None:
        past = [self.as_it_stands(message) for message in self.store.thread(chat_id)[:-1]]
        self._replies[chat_id] = reply = Reply(self.store, message_id)

        def write() -> None:
            reply.write(self._models.lease, self._prompter, settings, past)
            with self._lock:
                if self._replies.get(chat_id) is reply and "unsaved" not in reply.details:
                    del self._replies[chat_id]

        threading.Thread(target=write, name="reply", daemon=True).start()
