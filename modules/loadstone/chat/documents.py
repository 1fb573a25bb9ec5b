"""The text of a file that someone attaches: plain text, code, PDF or .docx."""

import io
import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from loadstone.chat.store.records import Attachment
from loadstone.errors import BadFileError, OutOfMemoryError, TooLargeError, WorkerError
from loadstone.extension import Refusal
from loadstone.files import decode_text, read_bytes, whole_text
from loadstone.formats.archives import Archive
from loadstone.generation.prompts import count_tokens
from loadstone.models.model import Model
from loadstone.process.child import Parent, limit_memory
from loadstone.process.parent import Child
from loadstone.settings import Limits, limit_hint
from loadstone.units import GIB, format_bytes, format_names

_KINDS = "Use text, code, a PDF or a .docx file."
_WORD_MARKS = {"tab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_WORD_SKIPPED = ("del", "moveFrom", "Fallback", "pPr", "instrText")


def attachment_of(name: str, data: bytes, limits: Limits, model: Model | None) -> tuple[Attachment, str]:
    """With any remark on it."""
    text, remark = read_document(name, data, limits)
    if len(text) > limits.template_bytes:  # no model could be sent it, whatever its context
        most = format_bytes(limits.template_bytes)
        raise TooLargeError(f"{name} has more than {most} of text. Attach a part of it. {limit_hint('template_bytes')}")
    file = Attachment(whole_text(name), text)
    tokens = count_tokens(model, file.for_model)
    if model and tokens >= model.runtime.context_length:
        limit = f"the context of {model.name} holds {model.runtime.context_length:,}"
        remark += f" {name} has {tokens:,} tokens, and {limit}. Attach a part of it, or raise context_length."
    return replace(file, tokens=tokens), remark.strip()


def read_for_extension(limits: Limits, path: Path) -> str:
    try:
        if path.is_file() and path.stat().st_size > limits.upload_bytes:
            most = format_bytes(limits.upload_bytes)
            raise BadFileError(f"{path.name} is larger than {most}. {limit_hint('upload_bytes')}")
        text, remark = read_document(path.name, read_bytes(path), limits)
    except BadFileError as error:
        raise Refusal(str(error)) from None
    if remark:
        logging.getLogger(__name__).warning("%s", remark)
    return text


def read_document(name: str, data: bytes, limits: Limits) -> tuple[str, str]:
    """Its text, and a remark on anything that is left out."""
    is_pdf = data[:1024].lstrip().startswith(b"%PDF-") or (name.lower().endswith(".pdf") and b"%PDF-" in data[:1024])
    if is_pdf or data.startswith(b"PK\3\4"):
        text, remark = _read_aside(name, data, is_pdf, limits)
    else:
        text, remark = _plain(name, data)
    if not text.strip():
        raise BadFileError(f"{name} has no text in it." + " If it is a scan, run it through OCR first." * is_pdf)
    return whole_text(text).replace("\0", "").replace("\r", "\n").strip("\n"), remark


def _plain(name: str, data: bytes) -> tuple[str, str]:
    notes: list[str] = []
    try:
        text = decode_text(data, name, notes)
    except BadFileError:
        raise BadFileError(f"{name} is not a kind of file that can be read, or is damaged. {_KINDS}") from None
    if "\0" in text[:8192]:
        raise BadFileError(f"{name} is not a kind of file that can be read. {_KINDS}")
    return text, " ".join(notes)


def _read_aside(name: str, data: bytes, is_pdf: bool, limits: Limits) -> tuple[str, str]:
    """A small file can keep a parser busy for ever, and only a process can be stopped."""
    child = Child(partial(_serve, name, data, is_pdf, limits), "document")
    try:
        text, remark = child.wait(timeout=limits.document_seconds)
    except TimeoutError:
        why = f"took more than {limits.document_seconds} s to read. {limit_hint('document_seconds')}"
        raise BadFileError(f"{name} {why}") from None
    except (WorkerError, OutOfMemoryError):
        raise BadFileError(f"{name} cannot be read: it is damaged, or too large. Save it again, or as text.") from None
    finally:
        child.close()
    return text, remark


def _serve(name: str, data: bytes, is_pdf: bool, limits: Limits, parent: Parent) -> None:
    limit_memory(4 * GIB)
    parent.send(_pdf(name, data) if is_pdf else _word(Archive(data, name, limits.archive_member_bytes)))


def _pdf(name: str, data: bytes) -> tuple[str, str]:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.ERROR)
    reader = pypdf.PdfReader(io.BytesIO(data))
    if reader.is_encrypted and not reader.decrypt(""):
        raise BadFileError(f"{name} needs a password. Save a copy without one.")
    pages = [page.extract_text().strip() for page in reader.pages]
    empty = [str(number) for number, page in enumerate(pages, 1) if not page]
    remark = f"These pages of {name} have no text, and may be pictures: {format_names(empty)}." if empty else ""
    return "\n\n".join(filter(None, pages)), remark


def _word(archive: Archive) -> tuple[str, str]:
    parts = [archive.read(f"word/{part}.xml") for part in ("document", "footnotes", "endnotes")]
    if parts[0] is None:
        raise BadFileError(f"{archive.name} is a zip file, but not a Word document. {_KINDS}")
    roots = [ElementTree.fromstring(part) for part in parts if part]
    has_pictures = any(element.tag.endswith("}blip") for element in roots[0].iter())
    text = "\n".join("".join(_words(root)).strip() for root in roots)
    return text, f"The pictures in {archive.name} are left out." * has_pictures


def _words(element: ElementTree.Element) -> Iterator[str]:
    kind = element.tag.rpartition("}")[2]
    if kind == "tr":
        yield " | ".join(" ".join("".join(_words(cell)).split()) for cell in element if not cell.tag.endswith("Pr"))
    elif kind not in _WORD_SKIPPED:
        yield (element.text or "") if kind == "t" else _WORD_MARKS.get(kind, "")
        for child in element:
            yield from _words(child)
    if kind in ("p", "tr"):
        yield "\n"
