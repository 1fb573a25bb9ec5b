"""Reads a soft prompt in any format. The content tells which."""

import base64
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from loadstone.errors import BadFileError
from loadstone.files import decode_text, parse_object
from loadstone.formats.archives import Archive
from loadstone.formats.gguf_header import GGUF_MAGIC
from loadstone.formats.safetensors_header import is_safetensors
from loadstone.formats.small_arrays import read_npy, read_pickled, read_safetensors
from loadstone.settings import Limits, limit_hint
from loadstone.softprompts import peft
from loadstone.softprompts.control_vectors import read_control_vector
from loadstone.softprompts.kobold import read_kobold
from loadstone.softprompts.soft_prompt import SoftPrompt, checked_embeds
from loadstone.units import MIB, format_bytes, format_names

# Of files that share a stem, the first takes it as its name.
SUFFIXES = (".zip", ".json", ".npy", ".safetensors", ".gguf")
_OUTLINED_BYTES = MIB


class NotASoftPromptError(BadFileError):
    """The file is not damaged: it is something else."""


def read_path(name: str, path: Path, limits: Limits) -> SoftPrompt:
    with _deep_prefix_in(path, limits) as read:
        if read:
            return peft.read_peft(name, path.name, read, limits.prefix_bytes)
    if path.is_dir():
        return peft.read_peft(
            name, path.name, partial(_read, path, limits, "upload_bytes"), limits.archive_member_bytes
        )
    return read_bytes(name, path.name, _read(path.parent, limits, "upload_bytes", path.name) or b"", limits)


def read_outline(name: str, path: Path, limits: Limits) -> SoftPrompt | None:
    """All but the values, if it is a large deep prefix."""
    with _deep_prefix_in(path, limits) as read:
        if read and len(start := read(peft.WEIGHTS, _OUTLINED_BYTES) or b"") >= _OUTLINED_BYTES:
            return peft.outline(name, path.name, read(peft.CONFIG), start)
    return None


@contextmanager
def _deep_prefix_in(path: Path, limits: Limits) -> Iterator[Callable[..., bytes | None] | None]:
    """What reads its files, or their starts, if it is one. They may be far larger than other soft prompts."""
    with ExitStack() as held:
        read: Callable[..., bytes | None] = partial(_read, path, limits, "prefix_bytes")
        try:
            if not path.is_dir():
                read = Archive(held.enter_context(path.open("rb")), path.name, limits.prefix_bytes, "prefix_bytes").read
            is_deep = peft.is_deep(read(peft.CONFIG, _OUTLINED_BYTES))
        except (BadFileError, OSError):  # reading it as any other will say what is wrong
            is_deep = False
        yield read if is_deep else None


def _read(folder: Path, limits: Limits, limit: str, file: str, count: int = -1) -> bytes | None:
    try:
        if (size := (folder / file).stat().st_size) > (most := getattr(limits, limit)):
            raise BadFileError(
                f"{file} has {format_bytes(size)}, far more than a soft prompt, and past the limit of "
                f"{format_bytes(most)}. {limit_hint(limit)}"
            )
        with (folder / file).open("rb") as opened:
            return opened.read(count)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise BadFileError(f"{file} cannot be read: {error.strerror}.") from None


def read_bytes(name: str, file: str, data: bytes, limits: Limits) -> SoftPrompt:
    suffix, most = Path(file).suffix.lower(), limits.archive_member_bytes
    if not data:
        raise BadFileError(f"{file} is empty. Download it again.")
    if data.startswith(GGUF_MAGIC) or suffix == ".gguf":
        return read_control_vector(name, file, data)
    if data.startswith(b"\x93NUMPY") or (suffix == ".npy" and not data.startswith(b"PK")):
        return SoftPrompt(name, checked_embeds(read_npy(data, file), file))
    if is_safetensors(data[:16]) or suffix == ".safetensors":
        tensors = read_safetensors(data, file)
        if len(tensors) != 1:
            found = f" ({format_names(sorted(tensors), 3)})" if tensors else ""
            raise BadFileError(f"{file} holds {len(tensors)} tensors{found}. A soft prompt is one tensor.")
        return SoftPrompt(name, checked_embeds(next(iter(tensors.values())), file))
    if data.startswith(b"PK") or suffix == ".zip":
        archive = Archive(data, file, most)
        if archive.read(peft.CONFIG) is None or archive.read("tensor.npy") is not None:
            return read_kobold(name, archive)
        return peft.read_peft(name, file, archive.read, most)
    if suffix == ".json":
        return _read_mkultra(name, file, data, most)
    raise NotASoftPromptError(f"{file} is not a soft prompt. Give a {', '.join(SUFFIXES)} file, or a PEFT folder.")


def _read_mkultra(name: str, file: str, data: bytes, member_limit: int) -> SoftPrompt:
    stored = parse_object(decode_text(data, file), file)
    if not isinstance(stored.get("tensor"), str):
        raise NotASoftPromptError(f"{file} has no `tensor` text in it, so it is not an mkultra soft prompt.")
    try:
        pickled = base64.b64decode(stored["tensor"])
    except ValueError as error:
        raise BadFileError(f"The tensor in {file} is not base64 ({error}). Download it again.") from None
    where = f"The tensor in {file}"
    if (values := read_pickled(pickled, where, member_limit).get("")) is None:
        raise BadFileError(f"{where} is a set of tensors. A soft prompt is one tensor.")
    facts = stored["metadata"] if isinstance(stored.get("metadata"), dict) else {}
    title, description = (str(facts.get(key) or "") for key in ("name", "description"))
    return SoftPrompt(name, checked_embeds(values, where), title, description=description)
