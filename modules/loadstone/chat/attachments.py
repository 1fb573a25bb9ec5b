"""What someone attaches to a message: a picture, a document, or a scan, whose pages go in as pictures."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from loadstone.chat.documents import read_with_scans
from loadstone.chat.store.chats import ChatStore
from loadstone.chat.store.records import Attachment
from loadstone.errors import LoadstoneError, TooLargeError
from loadstone.files import whole_text
from loadstone.generation.prompts import count_tokens
from loadstone.message import Image
from loadstone.models.model import Model
from loadstone.pictures import read_picture
from loadstone.settings import Limits, limit_hint
from loadstone.units import format_bytes

_PICTURE_STARTS = (b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff", b"GIF87a", b"GIF89a")
_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".heic", ".heif", ".avif", ".bmp", ".tif", ".tiff")


def is_picture(name: str, data: bytes) -> bool:
    """Or is meant as one, so that `read_picture` is what says why it cannot be used."""
    is_webp = data[:4] == b"RIFF" and data[8:12] == b"WEBP"
    return data.startswith(_PICTURE_STARTS) or is_webp or name.lower().endswith(_PICTURE_SUFFIXES)


def read_attachment(name: str, data: bytes, limits: Limits, *, sees: bool) -> tuple[Attachment, list[Image], str]:
    """With its pictures, and any remark on it. `sees` is whether the model that will read it can see."""
    if is_picture(name, data):
        text, images, remark = "", [read_picture(data, name)], ""
    else:
        text, images, remark = read_with_scans(name, data, limits, sees=sees)
    if len(text) > limits.template_bytes:  # no model could be sent it, whatever its context
        most = format_bytes(limits.template_bytes)
        raise TooLargeError(f"{name} has more than {most} of text. Attach a part of it. {limit_hint('template_bytes')}")
    return Attachment(whole_text(name), text, pictures=[image.digest for image in images]), images, remark


def attach(
    store: ChatStore, name: str, data: bytes, limits: Limits, model: Model | None
) -> tuple[str, Attachment, str]:
    """Keeps it as a draft's file. Returns that file's id, the file, and any remark on it."""
    file, images, remark = read_attachment(name, data, limits, sees=bool(model and model.capabilities.pictures))
    file = _counted(file, images, model)
    return store.draft_files.add(file, images), file, remark


def recount(store: ChatStore, file_id: str, model: Model | None) -> Attachment:
    """For when the model has changed since the file was attached."""
    file = store.draft_files.get(file_id, "That file")
    if (counted := _counted(file, map(store.pictures.get, file.pictures), model)) != file:
        store.draft_files.update(file_id, counted)
    return counted


def warning(file: Attachment, model: Model | None) -> str:
    """Why the model could not be sent it."""
    if model and file.pictures and not model.capabilities.pictures:
        return f"{model.name} cannot see pictures. Choose a model that can, or take them out."
    if model and file.tokens >= model.runtime.context_length:
        limit = f"the context of {model.name} holds {model.runtime.context_length:,}"
        return f"{file.name} has {file.tokens:,} tokens, and {limit}. Attach a part of it, or raise context_length."
    return ""


def _counted(file: Attachment, images: Iterable[Image], model: Model | None) -> Attachment:
    """A count of 0 says that it is not known."""
    costs: Sequence[int | None] = [None] * len(file.pictures)
    if model and model.capabilities.pictures:
        with suppress(LoadstoneError):  # the model is being unloaded, or will say itself what is wrong with it
            costs = [model.picture_tokens(image) for image in images]
    text_tokens = count_tokens(model, file.for_model) if file.text else 0
    return replace(file, tokens=0 if None in costs else text_tokens + sum(filter(None, costs)))
