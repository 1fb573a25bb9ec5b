"""Reading files as people save them, and writing files that are whole or absent."""

import json
import os
import re
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from loadstone.errors import BadFileError, BusyError, LoadstoneError

_Record = TypeVar("_Record")

_WINDOWS_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(?=\.|$)", re.IGNORECASE)
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# Those in which Excel and Notepad save. Rarer ones would only win wrong guesses on short files.
_CODE_PAGES = (*(f"cp{number}" for number in range(1250, 1259)), "cp874", "cp932", "cp949", "gb18030", "big5hkscs")
# Distinct bytes past ASCII. With fewer, one code page reads as well as another ("£5" or "Ł5"), so the commonest stands.
_FEWEST_TO_GUESS_BY = 5


def decode_text(data: bytes, name: str, notes: list[str] | None = None) -> str:
    """Line ends become LF. A code page can only be guessed, so `notes` gets a line that names the guess."""
    import chardet  # not at the top: the first-run installer imports this file before any package is there

    code_pages = _CODE_PAGES if len({*data.translate(None, bytes(range(128)))}) >= _FEWEST_TO_GUESS_BY else ("cp1252",)
    found = chardet.detect(data, include_encodings=_UNICODE + code_pages, max_bytes=len(data) + 1, compat_names=False)
    encoding = found["encoding"] or "utf-8"  # chardet names none for text with control codes, such as a coloured log
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        raise BadFileError(f"{name} is not text, or is damaged. Save it as UTF-8 text.") from None
    if notes is not None and not (encoding.startswith("utf") or text.isascii()):
        notes.append(f"{name} is not UTF-8, and was read as {encoding}. If letters look wrong, save it as UTF-8.")
    return text.replace("\r\n", "\n")


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), path.name)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BadFileError(f"{path.name} cannot be read: {error.strerror}.") from None


def parse_json(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadFileError(f"{name} is not valid JSON ({error}). Correct it or fetch it again.") from None


def without_fence(text: str) -> str:
    """What is copied from a chat often comes inside a Markdown fence. The lines keep their numbers."""
    fence = re.match(r"\s*+```\w*+", text)
    if fence and (body := text[fence.end() :].rstrip()).endswith("\n```"):
        return "\n" * fence[0].count("\n") + body.removesuffix("```")
    return text


def whole_text(text: str) -> str:
    """JSON and YAML can spell half of a surrogate pair, which cannot be stored or shown."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def lowered(values: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in values.items()}


def parse_object(text: str, name: str) -> dict[str, Any]:
    if not isinstance(value := parse_json(text, name), dict):
        raise BadFileError(f"{name} must hold a JSON object, in curly brackets. Correct it or fetch it again.")
    return value


def read_object(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.is_file():
        return {}
    return parse_object(read_text(path), path.name)


def read_record(path: Path, kind: type[_Record], version: int, cure: str) -> _Record:
    """A dataclass that was stored as a JSON object, with its format's `version` beside its fields."""
    from pydantic import TypeAdapter  # not at the top, as with chardet

    with suppress(BadFileError, ValueError):
        if (stored := read_object(path)).pop("version", None) == version:
            return TypeAdapter(kind).validate_python(stored)
    raise BadFileError(f"{path} is damaged, or a newer Loadstone wrote it. {cure}")


def write_object(path: Path, value: dict[str, Any]) -> None:
    with written_aside(path) as aside:
        aside.write_text(json.dumps(value, indent=2), encoding="utf-8")


def safe_file_name(name: str) -> str:
    """As close to `name` as every system allows, and inside its folder."""
    plain = "".join(letter if letter.isprintable() and letter not in '<>:"/\\|?*' else "-" for letter in name.strip())
    plain = plain.encode()[:160].decode(errors="ignore").strip(" .-") or "unnamed"
    return f"_{plain}" if _WINDOWS_DEVICES.match(plain) else plain


@contextmanager
def writing_to(folder: Path, flag: str) -> Iterator[None]:
    """Explains a full or read-only disk. `flag` is how the user chooses the folder."""
    try:
        yield
    except OSError as error:
        raise LoadstoneError(
            f"{folder} cannot be written to: {error.strerror}. Free some space, or choose another {flag}."
        ) from None


def write_new(path: Path, data: bytes) -> bool:
    """Write a whole file, unless there is one of that name. Returns whether it did."""
    claimed = False
    try:
        with written_aside(path) as aside:
            aside.write_bytes(data)
            path.touch(exist_ok=False)  # claims the name, against other processes too
            claimed = True
    except OSError as error:
        if claimed:
            path.unlink(missing_ok=True)
        elif isinstance(error, FileExistsError) and os.path.lexists(path):  # else a file is in its folder's place
            return False
        raise
    return True


@contextmanager
def written_aside(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It takes the place of `path` only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = path.with_name(f".{os.getpid()}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield aside
        with aside.open("r+b") as file:
            os.fsync(file.fileno())
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def writer_of(aside: Path) -> int | None:
    """The process that made a `written_aside` file, or None for any other file."""
    parts = aside.name.split(".")
    return int(parts[1]) if len(parts) == 4 and parts[3] == "tmp" and parts[1].isdigit() else None


@contextmanager
def locked(path: Path, *, refusal: str | None = None) -> Iterator[None]:
    """Hold a lock among processes. With no `refusal` to give, it waits. The system frees it if the holder dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        while not _try_lock(file.fileno()):
            if refusal:
                raise BusyError(refusal)
            time.sleep(0.2)
        yield


def _try_lock(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True
