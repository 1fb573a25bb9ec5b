"""Characters in other apps' files: text-generation-webui's, Pygmalion's, and cards of versions 1 to 3."""

import base64
import struct
import zlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from loadstone.chat.attachments import is_picture
from loadstone.chat.characters import Character, Lore
from loadstone.chat.importers.loose_files import (
    Imported,
    import_each,
    note_unused,
    parse_mapping,
    text_of,
    unknown_keys,
)
from loadstone.chat.json_store import JsonStore, first_problem
from loadstone.chat.thumbnails import shrunk
from loadstone.errors import BadFileError
from loadstone.files import lowered, whole_text
from loadstone.units import MIB

_PNG = b"\x89PNG\r\n\x1a\n"
_PICTURE_SIDE, _LARGEST_CARD = 384, 16 * MIB
_CREDITS = ("creator", "creator_notes", "character_version")
_STRUCTURE = ("spec", "spec_version", "data", "character_book", "alternate_greetings", "tags")


class Characters(JsonStore[Character]):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, Character)

    def import_files(self, files: dict[str, bytes]) -> Imported:
        """A picture with the same stem as a YAML or JSON file belongs to that."""
        texts = {Path(name).stem.lower() for name in files if not is_picture(name, files[name])}
        pictures = {Path(name).stem.lower(): name for name in files if is_picture(name, files[name])}

        def add(file: str, data: bytes, notes: list[str]) -> list[str]:
            character = read_character(file, data, notes)
            if not character.picture and (picture := pictures.get(Path(file).stem.lower())):
                character = replace(character, picture=thumbnail(picture, files[picture]))
            return [self.add(character.name, lambda free: replace(character, name=free))]

        paired = {name for stem, name in pictures.items() if stem in texts}
        return import_each({name: data for name, data in files.items() if name not in paired}, add)


def read_character(file: str, data: bytes, notes: list[str]) -> Character:
    is_card = is_picture(file, data)
    fields = parse_mapping(text_of(file, _card_in(file, data) if is_card else data, notes), file)
    if "greetings" in fields and "version" in fields:
        return _own(file, fields, notes)
    fields |= lowered(fields["data"]) if isinstance(fields.get("data"), dict) else {}
    used = set(_STRUCTURE)

    def text(*keys: str) -> str:
        """Under the first of these keys that has any. Another text under a later one stays unused."""
        given = {key: _text(file, key, fields.get(key)) for key in keys}
        found = next(filter(None, given.values()), "")
        used.update(key for key in keys if given[key] in (found, ""))
        return found

    name = text("name", "bot", "<|bot|>", "char_name")
    parts = (
        text("system_prompt").replace("{{original}}", "").strip(), text("context"), text("description"),
        *(f"{label}: {found}" for label, keys in (
            ("{{char}}'s persona", ["char_persona"]), ("Personality", ["personality"]),
            ("Scenario", ["scenario", "world_scenario"]),
        ) if (found := text(*keys))),
    )  # fmt: skip
    greetings = [text("greeting", "first_mes", "char_greeting"), *_texts(file, fields, "alternate_greetings")]
    book = lowered(fields["character_book"]) if isinstance(fields.get("character_book"), dict) else {}
    character = Character(
        name or whole_text(Path(file).stem).strip() or "Character",
        "\n\n".join(filter(None, parts)),
        [greeting for greeting in greetings if greeting],
        text("example_dialogue", "mes_example"),
        text("your_name", "user", "<|user|>"),
        text("soft_prompt"),
        thumbnail(file, data) if is_card else "",
        text("post_history_instructions").replace("{{original}}", "").strip(),
        _lore(file, book.get("entries")),
        int(_figure(book.get("scan_depth"), Character.lore_depth)),
        {key: text(key) for key in _CREDITS if text(key)} | {"tags": _texts(file, fields, "tags")},
    )
    if not (name or character.description or character.greetings):
        raise BadFileError(f"{file} holds no character: it has no name, description, context or greeting.")
    if not name:
        notes.append(f"The character in {file} has no name, so it is called {character.name}.")
    note_unused(file, unknown_keys(fields, used), notes)
    return character


def thumbnail(file: str, data: bytes) -> str:
    return base64.b64encode(shrunk(data, _PICTURE_SIDE, file)).decode()


def _card_in(file: str, data: bytes) -> bytes:
    """Not through Pillow, which refuses a compressed text of over a megabyte, and misses those behind an animation."""
    chunks, at = {}, len(_PNG) if data.startswith(_PNG) else len(data)
    while at + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        if kind in (b"tEXt", b"zTXt", b"iTXt"):
            keyword, _, body = data[at + 8 : at + 8 + length].partition(b"\0")
            chunks[keyword.lower()] = kind, body
        at += 12 + length
    if (found := chunks.get(b"ccv3") or chunks.get(b"chara")) is None:
        raise BadFileError(
            f"{file} is a picture with no character card in it. Editors and websites often strip the card: fetch the "
            "original PNG. To use this as a picture, make a new character and choose it there."
        )
    kind, body = found
    compressed = kind == b"zTXt" or (kind == b"iTXt" and body[:1] == b"\1")
    body = body[1:] if kind == b"zTXt" else body[2:].split(b"\0", 2)[-1] if kind == b"iTXt" else body
    try:
        body = zlib.decompressobj().decompress(body, _LARGEST_CARD) if compressed else body
        return body if body.lstrip().startswith(b"{") else base64.b64decode(body + b"==")
    except (ValueError, zlib.error):
        raise BadFileError(f"The card in {file} is damaged. Fetch it again.") from None


def _own(file: str, fields: dict[str, Any], notes: list[str]) -> Character:
    if str(fields.pop("version")).removesuffix(".0") != "1":
        raise BadFileError(f"{file} was written by a newer Loadstone. Update this one.")
    try:
        character = TypeAdapter(Character).validate_python(fields)
        picture = character.picture and thumbnail(file, base64.b64decode(character.picture))
    except ValueError as error:
        why = first_problem(error) if isinstance(error, ValidationError) else "its picture"
        raise BadFileError(f"{file} is damaged: {why}. Export it again.") from None
    note_unused(file, unknown_keys(fields, asdict(character)), notes)
    return replace(character, name=character.name.strip() or Path(file).stem, picture=picture)


def _text(file: str, key: str, value: object) -> str:
    if isinstance(value, list | dict) and value:
        raise BadFileError(f"In {file}, {key} must be text. Put it in quotes.")
    return whole_text(str(value)).replace("\r\n", "\n").strip() if value or type(value) is int else ""


def _texts(file: str, fields: dict[str, Any], key: str) -> list[str]:
    listed = fields.get(key)
    return [text for one in (listed if isinstance(listed, list) else [listed]) if (text := _text(file, key, one))]


def _figure(value: object, default: float) -> float:
    text = str(value) if isinstance(value, str | int | float) else ""
    return float(text) if text.removeprefix("-").replace(".", "", 1).isdecimal() and len(text) < 16 else default


def _lore(file: str, listed: object) -> list[Lore]:
    listed = list(listed.values()) if isinstance(listed, dict) else listed if isinstance(listed, list) else []
    entries = [lowered(entry) for entry in listed if isinstance(entry, dict)]

    def is_on(entry: dict[str, Any], key: str, default: bool = False) -> bool:
        return str(entry.get(key, default)).strip().lower() in ("true", "yes", "on", "1")

    return [
        Lore(
            content, _texts(file, entry, "keys"), _texts(file, entry, "secondary_keys") * is_on(entry, "selective"),
            is_on(entry, "constant"), is_on(entry, "case_sensitive"),
        )
        for entry in sorted(entries, key=lambda entry: _figure(entry.get("insertion_order"), 0))
        if is_on(entry, "enabled", True) and (content := _text(file, "content", entry.get("content")))
    ]  # fmt: skip
