"""Adds the chats in some files to the store, a few at a time. A bad chat or file is named, and holds up no other."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from pydantic import ValidationError

from loadstone.chat.importers.chat_schema import FiledChat
from loadstone.chat.importers.formats import KNOWN, Reader, readers
from loadstone.chat.importers.loose_files import Imported
from loadstone.chat.importers.reading import Reading, Surroundings, fingerprint
from loadstone.chat.importers.sources import Source, Sources
from loadstone.chat.importers.storing import Ready, message_keys, store_chat
from loadstone.chat.json_store import first_problem
from loadstone.chat.presets import complete_sampling
from loadstone.chat.store.chats import ChatStore
from loadstone.chat.store.database import StorageError
from loadstone.chat.store.titles import title_of
from loadstone.errors import BadFileError, CancelledError, LoadstoneError
from loadstone.files import whole_text
from loadstone.message import Image
from loadstone.settings import Limits
from loadstone.tasks import Task
from loadstone.units import MIB, format_names, format_number

# A transaction holds up its owner's other requests, so each is short.
_BATCH_MESSAGES, _BATCH_BYTES = 200, MIB
_MOST_SAID = 20  # notes, and problems
_LONGEST_TITLE = 200


@dataclass
class ImportedChats(Imported):
    """`keys` are the ids of the new chats."""

    grown: list[str] = field(default_factory=list)  # those that were here, and have got more
    known: int = 0  # how many were here in full
    cancelled: bool = False


def import_chats(store: ChatStore, files: Mapping[str, bytes]) -> ImportedChats:
    return ChatImport(store, Limits(), Task("The import")).run(Source.of(*file) for file in files.items())


class ChatImport:
    def __init__(
        self, store: ChatStore, limits: Limits, task: Task,
        character_named: Callable[[str], str | None] = lambda _: None,
    ) -> None:  # fmt: skip
        self._store, self._limits, self._task = store, limits, task
        self._sources, self._outcome = Sources(limits), ImportedChats()
        self._around = Surroundings(self._sources, limits, self._is_stored, character_named)
        self._batch: list[tuple[Ready, Reading]] = []
        self._batch_messages = self._batch_bytes = self._empty = 0
        self._empty_files: list[str] = []
        self._left_out = defaultdict[str, list[str]](list)  # the titles of the chats that lack each thing

    def run(self, files: Iterable[Source]) -> ImportedChats:
        """What has been stored stays, however it ends."""
        outcome = self._outcome
        try:
            for file in files:
                try:
                    self._sources.add(file)
                except LoadstoneError as error:
                    self._complain(file.name, error)
            chats = self._sources.chats()
            total, done = sum(one.size for one in chats) or 1, 0
            for source in chats:
                self._read_file(source, done / total, 1 / total)
                done += source.size
            self._write()
            if empty := self._empty_files:
                outcome.problems.append(f"There are no messages in {format_names(empty)}.")
            outcome.problems += self._sources.problems()
        except CancelledError:
            outcome.cancelled = True
        except StorageError as error:
            outcome.problems.insert(0, str(error))
        notes = [
            f"Left out of {format_number(len(titles), 'chat')} ({format_names(titles, 3)}): {whole_text(what)}."
            for what, titles in self._left_out.items()
        ]
        if self._empty:
            notes.append(f"Left out: {format_number(self._empty, 'chat')} with no messages.")
        outcome.notes, outcome.problems = _few([*notes, *outcome.notes], "note"), _few(outcome.problems, "problem")
        return outcome

    def _read_file(self, source: Source, start: float, per_byte: float) -> None:
        notes, problems_before, found, empty = list[str](), len(self._outcome.problems), 0, 0

        def on_read(position: int) -> None:
            self._task.raise_if_cancelled()
            self._task.report(self._task.detail, start + position * per_byte)

        try:
            on_read(0)
            for read in readers(source.values(self._limits, notes, on_read)):
                self._task.raise_if_cancelled()
                is_empty = self._take(read, Reading(self._around, source.name, notes))
                found, empty = found + 1, empty + is_empty
        except (CancelledError, StorageError):
            raise
        except LoadstoneError as error:
            self._complain(source.name, error)
        except RecursionError:
            self._complain(source.name, BadFileError(f"{source.name} is nested too deep to be a chat. {KNOWN}"))
        if found > empty:
            self._outcome.notes += dict.fromkeys(notes)
            self._empty += empty
        elif len(self._outcome.problems) == problems_before:
            self._empty_files.append(source.name)

    def _take(self, read: Reader, reading: Reading) -> bool:
        """Returns whether the chat is empty."""
        try:
            ready = _checked(read, reading)
        except StorageError:
            raise
        except LoadstoneError as error:
            self._complain(reading.file_name, error)
            return False
        if not ready.chat.messages:
            return True
        self._batch.append((ready, reading))
        self._batch_messages += len(ready.chat.messages)
        self._batch_bytes += reading.size + sum(len(one.content) for one in ready.chat.messages)
        if self._batch_messages >= _BATCH_MESSAGES or self._batch_bytes >= _BATCH_BYTES:
            self._write()
        return False

    def _write(self) -> None:
        batch, outcome = self._batch, self._outcome
        self._batch, self._batch_messages, self._batch_bytes = [], 0, 0
        with self._store.database.transaction() as db:
            results = [store_chat(db, ready) for ready, _ in batch]
        for (chat_id, result), (ready, reading) in zip(results, batch, strict=True):
            if result == "known":
                outcome.known += 1
                continue
            (outcome.keys if result == "new" else outcome.grown).append(chat_id)
            for what in dict.fromkeys(reading.left_out):
                self._left_out[what].append(f"“{ready.chat.title[:40]}”")
        count = len(outcome.keys) + len(outcome.grown) + outcome.known
        self._task.report(f"{format_number(count, 'chat')} so far", self._task.fraction)

    def _complain(self, file: str, error: LoadstoneError) -> None:
        self._outcome.problems.append(str(error) if file in str(error) else f"{file}: {error}")

    def _is_stored(self, image: Image) -> bool:
        with self._store.database.transaction() as db:
            return bool(db.execute("SELECT 1 FROM pictures WHERE digest = ?", (image.digest,)).fetchone())


def _checked(read: Reader, reading: Reading) -> Ready:
    fields = read(reading)
    named = whole_text(str(fields.get("title") or ""))[:60]
    where = f"“{named}” in {reading.file_name}" if named else reading.file_name
    try:
        chat = FiledChat.model_validate(fields)
    except ValidationError as error:
        raise BadFileError(f"{where} is damaged: {first_problem(error)}. Export it again.") from None
    chat.settings.mix  # noqa: B018 (raises on a value out of range)
    complete_sampling(chat.settings.sampling)
    if len(keys := message_keys(chat.messages)) < len(chat.messages):
        raise BadFileError(f"The messages of {where} do not join up into a chat. Export it again.")
    if chat.settings.tools:  # a file from someone else must not switch any on
        reading.leave_out("the choice of tools")
    chat.settings = replace(chat.settings, system_prompt=whole_text(chat.settings.system_prompt), tools=[])
    if not chat.source:  # so it is the same chat only if all of it is the same
        files = [one.details.get("attachments") for one in chat.messages]
        chat.source = f"content:{fingerprint([chat.title, chat.settings.system_prompt, [*keys.values()], files])}"
    first = next((one for one in chat.messages if one.role == "user"), next(iter(chat.messages), None))
    chat.title = " ".join(chat.title.split())[:_LONGEST_TITLE] or title_of(first.content if first else "")
    return Ready(chat, keys, [*reading.pictures.values()])


def _few(said: list[str], noun: str) -> list[str]:
    said = [*dict.fromkeys(said)]
    rest = [f"There are {format_number(len(said) - _MOST_SAID, f'more {noun}')}."] if said[_MOST_SAID + 1 :] else []
    return [*said[:_MOST_SAID], *rest] if rest else said
