"""The files of one import, with those inside its zips. Each is read where it lies, and nothing is unpacked to disk."""

import io
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import PureWindowsPath
from typing import IO, Any

from loadstone.chat.importers.json_stream import JsonStream
from loadstone.chat.importers.loose_files import text_of
from loadstone.errors import BadFileError, TooLargeError
from loadstone.files import whole_text
from loadstone.settings import Limits, limit_hint
from loadstone.units import MIB, format_bytes, format_names

_LARGEST_EDITED = 4 * MIB  # a larger file was written by a program, and so is in Unicode
_LONGEST_EMPTY = 32  # bytes of JSON, such as {"chats": []}
_ATTACHMENTS = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".dat", ".pdf", ".docx")
_CHATGPT_ID = re.compile(r"file[-_][A-Za-z0-9]+")  # ChatGPT begins a file's name with it
# ChatGPT's and LM Studio's files of chats, and the others that they write beside those.
_APP_CHATS = re.compile(r"conversations(-\d+)?\.json|.*\.conversation\.json", re.IGNORECASE)
_BESIDE_CHATS = re.compile(
    r"chat\.html|(user|user_settings|message_feedback|model_comparisons|(shared|sectioned)_conversations|group_chats"
    r"|library[-_]files|conversation_asset_file_names|export_manifest|ads|shopping|sora|.*\.metadata)\.json",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Source:
    name: str  # without its folders
    size: int
    open: Callable[[], IO[bytes]]

    @classmethod
    def of(cls, name: str, data: bytes) -> "Source":
        return cls(name, len(data), partial(io.BytesIO, data))

    def head(self, count: int) -> bytes:
        with _explained(self.name), self.open() as file:
            return file.read(count)

    def read(self, limits: Limits) -> bytes:
        if self.size > limits.archive_member_bytes:
            most, hint = format_bytes(limits.archive_member_bytes), limit_hint("archive_member_bytes")
            raise TooLargeError(f"{self.name} is larger than {most}. {hint}")
        return self.head(self.size)

    def values(self, limits: Limits, notes: list[str], on_read: Callable[[int], None]) -> Iterator[Any]:
        """As `JsonStream.values`. `on_read` is told how far into the file it has got."""
        most = limits.archive_member_bytes
        if self.size <= _LARGEST_EDITED:
            whole = io.StringIO(text := text_of(self.name, self.read(limits), notes))

            def read_on(count: int) -> str:
                on_read(self.size * whole.tell() // len(text))
                return whole.read(count)

            yield from JsonStream(read_on, self.name, most).values()
            return
        encoding = json.detect_encoding(self.head(4))
        with _explained(self.name):
            file = self.open()

        def read(count: int) -> str:
            with _explained(self.name):
                on_read(file.tell())
                return decoded.read(count)

        with io.TextIOWrapper(file, encoding) as decoded:
            yield from JsonStream(read, self.name, most).values()


class Sources:
    """Some hold chats. The rest are there for the messages that name them."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._unpacked = limits, 0
        self._candidates: list[Source] = []  # those that may hold chats
        self._loose: set[str] = set()  # the names of those that were chosen one by one
        self._zips_without_chats: dict[str, set[str]] = {}  # with their members' names
        self._by_name: dict[str, Source] = {}
        self._used: set[str] = set()

    def add(self, source: Source) -> None:
        if source.head(4) in (b"PK\3\4", b"PK\5\6") and not source.name.lower().endswith(".docx"):
            self._add_zip(source)
        else:
            self._candidates.append(source)
            self._loose.add(source.name)
            self._remember(source)

    def chats(self) -> list[Source]:
        """Once all have been added. Someone may have unpacked an app's export, and chosen everything in it."""
        if any(_APP_CHATS.fullmatch(one.name) for one in self._candidates):
            return [one for one in self._candidates if _may_hold_chats(one.name)]
        return [one for one in self._candidates if not one.name.lower().endswith(_ATTACHMENTS)]

    def find(self, where: str) -> Source | None:
        """By a path or an address that ends in its name, or by ChatGPT's id for it."""
        path = where.rpartition("://")[2]
        if found := self._by_name.get(_with_folder(path)) or self._by_name.get(PureWindowsPath(path).name):
            self._used.add(found.name)
        return found

    def problems(self) -> list[str]:
        """Once the chats have been read: what was chosen, and has been of no use."""
        said = []
        for name, members in self._zips_without_chats.items():
            if members.isdisjoint(self._used):  # a large export has its pictures in zips of their own
                nested = any(member.lower().endswith(".zip") for member in members)
                cure = "Unpack it, and choose the zips inside." if nested else "Choose it with the file that has them."
                said.append(f"{name} has no .json or .jsonl file of chats in it. {cure}")
        unused = self._loose - self._used - {one.name for one in self.chats()}
        if names := sorted(name for name in unused if not _BESIDE_CHATS.fullmatch(name)):
            said.append(f"No message that was read has these files: {format_names(names)}.")
        if (groups := self._by_name.get("group_chats.json")) and groups.size > _LONGEST_EMPTY:
            said.append("ChatGPT's group chats, in group_chats.json, cannot be imported.")
        return said

    def _remember(self, source: Source) -> None:
        self._by_name[source.name] = source
        if file_id := _CHATGPT_ID.match(source.name):
            self._by_name.setdefault(file_id[0], source)

    def _add_zip(self, source: Source) -> None:
        with _explained(source.name):
            archive = zipfile.ZipFile(source.open())
        members = {
            one.filename: Source(whole_text(name), one.file_size, partial(_open_member, archive, one))
            for one in archive.infolist()
            if not one.is_dir() and not (name := PureWindowsPath(one.filename).name).startswith(".")
        }
        if not (chats := _chat_files(members)):
            self._zips_without_chats[source.name] = {one.name for one in members.values()}
        self._unpacked += sum(one.size for one in chats)
        if self._unpacked > self._limits.import_bytes:
            most, hint = format_bytes(self._limits.import_bytes), limit_hint("import_bytes")
            raise TooLargeError(f"The chats in {source.name} unpack to more than {most}. {hint}")
        self._candidates += chats
        for path, member in members.items():
            self._remember(member)
            self._by_name[_with_folder(path)] = member


def _with_folder(path: str) -> str:
    """SillyTavern has a folder of pictures for each character, so a name alone may be another's."""
    return "/".join(PureWindowsPath(path).parts[-2:])


def _may_hold_chats(name: str) -> bool:
    is_attachment = (file_id := _CHATGPT_ID.match(name)) and len(file_id[0]) > 20  # unlike someone's file-2.json
    return name.lower().endswith((".json", ".jsonl")) and not (is_attachment or _BESIDE_CHATS.fullmatch(name))


def _chat_files(members: Mapping[str, Source]) -> list[Source]:
    """An app's export or folder has other JSON beside its chats, such as the account's details."""
    kinds: list[Callable[[str, str], object]] = [
        lambda _, name: _APP_CHATS.fullmatch(name),
        lambda path, name: name.endswith(".jsonl") and re.search(r"(^|[/\\])(group )?chats[/\\]", path),  # SillyTavern
        lambda _, name: _may_hold_chats(name),
    ]
    found = ([one for path, one in sorted(members.items()) if is_chat(path, one.name.lower())] for is_chat in kinds)
    return next(filter(None, found), [])


def _open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # zipfile bounds a read only for these
        raise BadFileError(f"{whole_text(member.filename)} is compressed in a rare way. Unpack it, and choose it so.")
    return archive.open(member)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise BadFileError(f"{name} is not text, or is damaged. Save it as UTF-8 text.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise BadFileError(f"{name} cannot be read ({error}). Download it again.") from None
