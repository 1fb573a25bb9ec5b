"""What a person does in a chat: send, compare, edit, regenerate, continue, stop, delete."""

import secrets
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from loadstone.chat.cards import Characters
from loadstone.chat.characters import Character
from loadstone.chat.context import chat_request
from loadstone.chat.presets import Presets
from loadstone.chat.project_search import Asker, ProjectSearch
from loadstone.chat.reply import Leaser, Reply
from loadstone.chat.sight import check_sight, pictures_in, unseen_pictures
from loadstone.chat.store.allowed_tools import AllowedTools
from loadstone.chat.store.chats import ChatStore, complete_title
from loadstone.chat.store.records import Attachment, ChatSettings, StoredMessage
from loadstone.chat.store.tree import Tree
from loadstone.chat.tools import ChatTools
from loadstone.chat.turns import calls_after_edit, calls_carried_on
from loadstone.chat.variants import Variant, settled, take_up
from loadstone.engine.disk.folders import PrefixFolders
from loadstone.errors import BusyError, LoadstoneError, NoModelError, NotFoundError
from loadstone.files import whole_text
from loadstone.generation.pipeline import Pipeline
from loadstone.generation.prompts import Prompter
from loadstone.generation.request import GenerationRequest
from loadstone.mcp_client.servers import McpServers
from loadstone.models.model import Model
from loadstone.models.selection import ModelSelection
from loadstone.people import acting

Changes = Mapping[str, Any]
_KEPT_BY_AN_EDIT = ("model", "loader", "runtime", "options", "soft_prompt", "sampling", "seed")


@dataclass(frozen=True)
class _Job:
    reply: Reply
    lease: Leaser
    settings: ChatSettings


class Conversations:
    """Whatever can be refused is refused before anything is stored, so that the draft stays with its writer."""

    def __init__(
        self, store: ChatStore, models: ModelSelection, prompter: Prompter, pipeline: Pipeline, presets: Presets,
        characters: Characters, servers: McpServers | None = None, search: ProjectSearch | None = None,
        prefix_folders: PrefixFolders | None = None,
    ) -> None:  # fmt: skip
        self.store, self._search, self._prefix_folders = store, search, prefix_folders
        self._models, self._prompter, self._pipeline = models, prompter, pipeline
        self._presets, self._characters, self._servers = presets, characters, servers
        self._replies: dict[str, list[Reply]] = {}  # by chat; several in a comparison
        self._lock = threading.Lock()  # so that two tabs cannot start two replies in one chat

    def greet(self, character_id: str, changes: Changes) -> str:
        """A new chat, which the character opens. Returns its id."""
        character = self._characters.get(character_id)
        own = {"character": character_id} | ({"soft_prompt": character.soft_prompt} if character.soft_prompt else {})
        chat_id = self.store.create(character.name, ChatSettings(**{**changes, **own}), named=False).id
        with self.store.tree(chat_id) as tree:
            greetings = [tree.add(None, "assistant", character.filled(text)) for text in character.greetings]
            tree.move_head(next(iter(greetings), None))
        return chat_id

    def send(
        self, chat_id: str | None, text: str, changes: Changes, attachments: Sequence[Attachment] = (),
        variants: Sequence[Variant] = (), *, project_id: str | None = None,
    ) -> str:  # fmt: skip
        """Add a message and start the reply. With no chat, in a new one of that project. Returns the chat's id."""
        if not ((text := whole_text(text)).strip() or attachments):
            raise LoadstoneError("Write a message first.")
        if project_id:
            changes = {**asdict(self.store.projects.get(project_id).settings), **changes}
        with self._lock:
            settings = self._checked(chat_id, changes, needs_model=not variants)
            if any(file.pictures for file in attachments):
                check_sight(self._models, settings, variants)
            sides = self._sides(variants, settings) if variants else [({}, self._leaser(settings), settings)]
            subject = text if text.strip() else attachments[0].name
            chat_id = chat_id or self.store.create(subject, settings, project_id=project_id).id
            self.store.change_settings(chat_id, changes)
            with self.store.tree(chat_id) as tree:
                files = {"attachments": [asdict(one) for one in attachments]} if attachments else {}
                asked = tree.add(tree.head, "user", text, details=files)
                ids = [tree.add(asked, "assistant", "", "streaming", details) for details, _, _ in sides]
                tree.move_head(ids[0], touched=True, comparing=bool(variants))
                complete_title(tree, subject)
            jobs = [_Job(Reply(self.store, at, **side[0]), *side[1:]) for at, side in zip(ids, sides, strict=True)]
            self._start(chat_id, asked, jobs, is_new=True)
        return chat_id

    def choose(self, chat_id: str, message_id: int) -> str:
        """End a comparison. The chat goes on from that reply, with what made it. Returns its model's name."""
        with self._lock:
            message = self._message(chat_id, message_id)
            if not ((chat := self.store.find(chat_id)) and chat.comparing and "contender" in message.details):
                raise LoadstoneError("That comparison has ended. Its replies are now versions of one another.")
            chosen = Variant(**message.details["contender"])
            changes = chosen.changes(self._presets) | ({"model": chosen.model} if chat.settings.model else {})
            take_up(chosen, self._models)
            for reply in reversed(self._replies.get(chat_id, ())):  # the last first, or the next would start
                if reply.id != message_id:
                    reply.stop()
            with self.store.tree(chat_id) as tree:
                tree.show(message_id)
            self.store.change_settings(chat_id, changes)
        return chosen.model

    def regenerate(self, chat_id: str, changes: Changes, message_id: int | None = None) -> None:
        """Another version of a reply, or for the user's own message, a reply to it. With no id, of the last one."""

        def parent(_: Tree, message: StoredMessage) -> int | None:
            return message.id if message.role == "user" else message.parent_id

        self._answer(chat_id, changes, message_id, parent)

    def carry_on(self, chat_id: str, changes: Changes, message_id: int | None = None, text: str | None = None) -> None:
        """A version of a reply that begins with `text`, or with the reply as it stands."""
        message = self._message(chat_id, message_id)
        if message.role != "assistant":
            raise LoadstoneError("Only a reply can be continued.")
        continued = message.own_words if text is None else whole_text(text)
        self._answer(chat_id, changes, message.id, lambda _, old: old.parent_id, continued=continued)

    def resend(self, chat_id: str, changes: Changes, message_id: int, text: str, removed: Collection[int] = ()) -> None:
        """Another version of the user's message, with a reply of its own. `removed` are places among its files."""

        def parent(tree: Tree, old: StoredMessage) -> int:
            if old.role != "user":
                raise LoadstoneError("Only a message of yours can be sent again.")
            return tree.add(old.parent_id, "user", whole_text(text), details=_edited_details(old, text, removed))

        self._answer(chat_id, changes, message_id, parent, is_new=True)

    def edit(self, chat_id: str, message_id: int, text: str, removed: Collection[int] = ()) -> None:
        """Another version of a message. What follows the old one follows both."""
        with self._idle_tree(chat_id) as tree:
            old = tree.get(message_id)
            if text != old.content or removed:
                tree.rewrite(old, whole_text(text), _edited_details(old, text, removed) | {"edited": True})

    def show_version(self, chat_id: str, message_id: int) -> None:
        with self._idle_tree(chat_id) as tree:
            tree.show(tree.get(message_id).id)

    def delete_message(self, chat_id: str, message_id: int) -> bool:
        """Returns whether it went alone, and not with all that follows it."""
        with self._idle_tree(chat_id) as tree:
            self._erase_prefixes(chat_id)
            return tree.delete(tree.get(message_id))

    def restore_message(self, chat_id: str, message_id: int) -> None:
        with self._idle_tree(chat_id) as tree:
            tree.restore(message_id)

    def stop(self, chat_id: str) -> None:
        for reply in reversed(self._replies.get(chat_id, ())):  # the last first, or the next would start
            reply.stop()

    def delete(self, chat_id: str) -> None:
        with self._lock:
            self.stop(chat_id)
            self.store.delete(chat_id)
            self._erase_prefixes(chat_id)

    def cache_folder(self, chat_id: str) -> Path | None:
        """For what a model reads of it. None once it has been deleted."""
        with self._lock:
            return self._cache_folder(chat_id) if self.store.find(chat_id) else None

    def reply_in(self, chat_id: str, message_id: int | None = None) -> Reply | None:
        """The chat's reply that is being written, or that could not be saved."""
        return next((reply for reply in self._replies.get(chat_id, ()) if message_id in (None, reply.id)), None)

    def as_it_stands(self, message: StoredMessage) -> StoredMessage:
        """A stored message, brought up to date if it is being written."""
        if message.status != "streaming":
            return message
        if reply := self.reply_in(message.chat_id, message.id):
            return replace(message, status=reply.status, content=reply.text, details=reply.details)
        stored = self.store.message(message.id) or message  # it may have ended since it was read
        return replace(stored, status="interrupted") if stored.status == "streaming" else stored

    def close(self) -> None:
        for chat_id, replies in list(self._replies.items()):
            self.stop(chat_id)
            for reply in replies:
                reply.ended.wait(2)

    def _cache_folder(self, chat_id: str) -> Path | None:
        return self._prefix_folders.folder(acting().name, chat_id) if self._prefix_folders else None

    def _erase_prefixes(self, chat_id: str) -> None:
        if self._prefix_folders:
            self._prefix_folders.erase_chat(chat_id)

    def _message(self, chat_id: str, message_id: int | None) -> StoredMessage:
        with self.store.tree(chat_id) as tree:
            if (wanted := message_id or tree.head) is None:
                raise LoadstoneError("There is no reply yet. Send a message first.")
            message = tree.get(wanted)
        return self.as_it_stands(message)

    def _answer(
        self,
        chat_id: str,
        changes: Changes,
        message_id: int | None,
        parent: Callable[[Tree, StoredMessage], int | None],
        *,
        is_new: bool = False,
        continued: str | None = None,
    ) -> None:
        with self._lock:
            settings, message = self._checked(chat_id, changes, continued), self._message(chat_id, message_id)
            self.store.change_settings(chat_id, changes)
            with self.store.tree(chat_id) as tree:
                asked = parent(tree, message)
                if asked is None and not self.character(settings.character):
                    raise LoadstoneError("There is no message before this reply to answer. Edit it instead.")
                if asked and (question := tree.get(asked)).role == "user" and pictures_in(question.details):
                    check_sight(self._models, settings)
                calls = {} if continued is None else calls_carried_on(message, continued)
                tree.move_head(at := tree.add(asked, "assistant", continued or "", "streaming", calls), touched=True)
            job = _Job(Reply(self.store, at, continued or "", **calls), self._leaser(settings), settings)
            self._start(chat_id, asked, [job], is_new=is_new, continued=continued)

    def _checked(
        self, chat_id: str | None, changes: Changes, continued: str | None = None, *, needs_model: bool = True
    ) -> ChatSettings:
        if chat_id:
            self._require_idle(chat_id)
            if (chat := self.store.find(chat_id)) and chat.comparing:
                raise LoadstoneError("Choose the reply to carry on from first.")
        settings = replace(self.store.change_settings(chat_id, {}) if chat_id else ChatSettings(), **changes)
        if needs_model and (model := self._answering(settings)):
            request = chat_request(model, settings, None, (), continued=continued, picture=self.store.pictures.get)
            request.check()
            self._prompter.prompt_embeds(model, request.mix)
            if not model.capabilities.tokenizer:  # it has more to refuse, and its prompt costs nothing to make
                model.check(self._prompter.prompt(model, request).request)
        return settings

    def _answering(self, settings: ChatSettings) -> Model | None:
        """None if it has yet to be loaded. Raises if there will be none."""
        if not settings.model:
            if self._models.manager.loading:
                return None
            if self._models.current is None:
                raise NoModelError("No model is loaded. Choose one at the top, or add one in the Models tab.")
        if (model := loaded_model(self._models, settings)) is None and settings.model not in self._models.choosable():
            why = "is no longer among the models" if acting().is_admin else "is not loaded"
            raise NoModelError(f"The model that is set for this chat, {settings.model}, {why}. Choose one at the top.")
        return model

    def _leaser(self, settings: ChatSettings) -> Leaser:
        return partial(self._models.lease, settings.model or None)

    def character(self, character_id: str) -> Character | None:
        """A chat goes on without a character who has been deleted, and has them again if they are brought back."""
        try:
            return self._characters.get(character_id) if character_id else None
        except NotFoundError:
            return None

    def _sides(
        self, variants: Sequence[Variant], settings: ChatSettings
    ) -> list[tuple[dict[str, Any], Leaser, ChatSettings]]:
        # One seed for all, so that the replies differ by the choices and not by chance.
        seed = secrets.randbelow(2**31) if settings.seed is None else settings.seed
        return [
            (
                {"contender": asdict(one)},  # its stored name
                partial(self._models.lease_as, one.model, one.loader),
                replace(settings, seed=seed, **one.changes(self._presets)),
            )
            for one in settled(variants, self._models)
        ]

    @contextmanager
    def _idle_tree(self, chat_id: str) -> Iterator[Tree]:
        with self._lock:
            self._require_idle(chat_id)
            with self.store.tree(chat_id) as tree:
                yield tree

    def _require_idle(self, chat_id: str) -> None:
        if any(not reply.ended.is_set() for reply in self._replies.get(chat_id, ())):
            raise BusyError("A reply is still being written in this chat. Wait for it, or press Stop.")

    def _start(
        self, chat_id: str, asked: int | None, jobs: list[_Job], *, is_new: bool, continued: str | None = None
    ) -> None:
        unsaved = {reply.id: reply.text for reply in self._replies.get(chat_id, ()) if "unsaved" in reply.details}
        self._replies[chat_id] = replies = [job.reply for job in jobs]
        folder = self._cache_folder(chat_id)

        def ask(job: _Job, model: Model) -> GenerationRequest:
            with self.store.tree(chat_id) as tree:
                past = [replace(one, content=unsaved.get(one.id, one.content)) for one in tree.path(asked)]
            is_unhooked = is_new and not any("sampling" in one.details for one in replies)  # the input hooks run once
            if unseen := unseen_pictures(past, model):
                job.reply.details = job.reply.details | {"unseen_pictures": unseen}
            character, picture = self.character(job.settings.character), self.store.pictures.get
            request = chat_request(
                model, job.settings, character, past, is_new=is_unhooked, continued=continued, picture=picture
            )
            return replace(request, cache_folder=folder)

        def write() -> None:
            for job in jobs:
                if not job.reply.ended.is_set():
                    chosen, allowed = job.settings.tools, AllowedTools(self.store.database)
                    tools = ChatTools(self._servers, chosen, allowed) if self._servers and chosen else None
                    steps: tuple[Leaser, Asker] = job.lease, partial(ask, job)
                    if self._search:
                        steps = self._search.around(*steps, chat_id, asked, job.reply)
                    job.reply.write(*steps, self._pipeline, tools)
            with self._lock:
                if self._replies.get(chat_id) is replies and not any("unsaved" in one.details for one in replies):
                    del self._replies[chat_id]

        threading.Thread(target=copy_context().run, args=[write], name="reply", daemon=True).start()


def loaded_model(models: ModelSelection, settings: ChatSettings) -> Model | None:
    """The one that answers a chat with these settings, if it is loaded."""
    return models.manager.find(settings.model) if settings.model else models.current


def _edited_details(old: StoredMessage, text: str, removed: Collection[int]) -> dict[str, Any]:
    files = [file for place, file in enumerate(old.details.get("attachments", ())) if place not in removed]
    if not (text.strip() or files):
        raise LoadstoneError("A message cannot be empty. To take it out, delete it.")
    details = {name: old.details[name] for name in _KEPT_BY_AN_EDIT if name in old.details}
    return details | calls_after_edit(old, whole_text(text)) | ({"attachments": files} if files else {})
