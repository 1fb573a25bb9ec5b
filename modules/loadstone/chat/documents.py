"""The text of a document: plain text, code, PDF or .docx."""

import io
import logging
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from loadstone.chat.scans import drawn_pages, scanned_pages
from loadstone.errors import BadFileError, OutOfMemoryError, TooLargeError, WorkerError
from loadstone.extension import Refusal
from loadstone.files import decode_text, read_bytes, whole_text
from loadstone.formats.archives import Archive
from loadstone.message import Image
from loadstone.process.child import Parent, limit_memory
from loadstone.process.parent import Child
from loadstone.settings import Limits, limit_hint
from loadstone.units import GIB, format_bytes, format_names

_KINDS = "Use text, code, a PDF or a .docx file."
_WORD_MARKS = {"tab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_WORD_SKIPPED = ("del", "moveFrom", "Fallback", "pPr", "instrText")

_Read = tuple[str, list[Image], str]  # its text, its scanned pages, and a remark
_Draws = Literal["always", "without text", "never"]  # when a PDF's scanned pages are made into pictures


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
    text, _, remark = _read(name, data, limits, "never")
    return text, remark


def read_with_scans(name: str, data: bytes, limits: Limits, *, sees: bool) -> _Read:
    """A PDF's scanned pages come as pictures: for a model that cannot see, only if there is nothing else."""
    return _read(name, data, limits, "always" if sees else "without text")


def _read(name: str, data: bytes, limits: Limits, draws: _Draws) -> _Read:
    is_pdf = data[:1024].lstrip().startswith(b"%PDF-") or (name.lower().endswith(".pdf") and b"%PDF-" in data[:1024])
    if is_pdf or data.startswith(b"PK\3\4"):
        text, pages, remark = _read_aside(name, partial(_pdf, draws) if is_pdf else _word, data, limits)
    else:
        (text, remark), pages = _plain(name, data), []
    if not (text.strip() or pages):
        cure = " If it is a scan, run it through OCR first." if is_pdf and draws == "never" else ""
        raise BadFileError(f"{name} has no text in it.{cure}")
    return whole_text(text).replace("\0", "").replace("\r", "\n").strip("\n"), pages, remark


def _plain(name: str, data: bytes) -> tuple[str, str]:
    notes: list[str] = []
    try:
        text = decode_text(data, name, notes)
    except BadFileError:
        raise BadFileError(f"{name} is not a kind of file that can be read, or is damaged. {_KINDS}") from None
    if "\0" in text[:8192]:
        raise BadFileError(f"{name} is not a kind of file that can be read. {_KINDS}")
    return text, " ".join(notes)


def _read_aside(name: str, read: Callable[[str, bytes, Limits], _Read], data: bytes, limits: Limits) -> _Read:
    """A small file can keep a parser busy for ever, and only a process can be stopped."""
    child = Child(partial(_serve, partial(read, name, data, limits)), "document")
    try:
        text, pages, remark = child.wait(timeout=limits.document_seconds)
    except TimeoutError:
        why = f"took more than {limits.document_seconds} s to read. {limit_hint('document_seconds')}"
        raise BadFileError(f"{name} {why}") from None
    except (WorkerError, OutOfMemoryError):
        raise BadFileError(f"{name} cannot be read: it is damaged, or too large. Save it again, or as text.") from None
    finally:
        child.close()
    return text, pages, remark


def _serve(read: Callable[[], _Read], parent: Parent) -> None:
    limit_memory(4 * GIB)
    parent.send(read())


def _pdf(draws: _Draws, name: str, data: bytes, limits: Limits) -> _Read:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.ERROR)
    reader = pypdf.PdfReader(io.BytesIO(data))
    if reader.is_encrypted and not reader.decrypt(""):
        raise BadFileError(f"{name} needs a password. Save a copy without one.")
    pages = [page.extract_text().strip() for page in reader.pages]
    text, scans = "\n\n".join(filter(None, pages)), scanned_pages(data, pages)
    numbers = format_names([str(at + 1) for at in scans])
    left_out = f"These pages of {name} are pictures, and are left out: {numbers}." if scans else ""
    if not scans or draws == "never" or (text and draws == "without text"):
        return text, [], left_out
    if len(scans) > limits.scanned_pages:
        why = f"{name} has {len(scans):,} scanned pages, and at most {limits.scanned_pages:,} can go in as pictures."
        raise TooLargeError(f"{why} Attach a part of it, or run it through OCR. {limit_hint('scanned_pages')}")
    which = f"These pages of {name} are scans, and go in as pictures: {numbers}."
    return text, drawn_pages(data, scans), which if len(scans) < len(pages) else f"{name} goes in as pictures."


def _word(name: str, data: bytes, limits: Limits) -> _Read:
    archive = Archive(data, name, limits.archive_member_bytes)
    parts = [archive.read(f"word/{part}.xml") for part in ("document", "footnotes", "endnotes")]
    if parts[0] is None:
        raise BadFileError(f"{archive.name} is a zip file, but not a Word document. {_KINDS}")
    roots = [ElementTree.fromstring(part) for part in parts if part]
    has_pictures = any(element.tag.endswith("}blip") for element in roots[0].iter())
    text = "\n".join("".join(_words(root)).strip() for root in roots)
    return text, [], f"The pictures in {archive.name} are left out." * has_pictures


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
