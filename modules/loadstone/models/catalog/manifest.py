"""The note that marks a folder's downloads as unfinished, and says how to resume them."""

from dataclasses import asdict, dataclass
from pathlib import Path

from loadstone.errors import BadFileError
from loadstone.files import read_object, write_object

MANIFEST_NAME = ".loadstone-download.json"
_VERSION = 2


@dataclass(frozen=True)
class Manifest:
    repository: str
    gguf: str | None  # the chosen file; None for a transformers folder
    files: list[str]


def read_manifests(folder: Path) -> list[Manifest]:
    """One for each unfinished download, the latest last."""
    try:
        stored = read_object(folder / MANIFEST_NAME)
        listed = [stored] if stored["version"] == 1 else stored["downloads"]
        return [Manifest(str(one["repository"]), one["gguf"], [str(name) for name in one["files"]]) for one in listed]
    except (BadFileError, KeyError, TypeError):
        return []  # the files then speak for themselves


def note_download(folder: Path, manifest: Manifest) -> None:
    _write(folder, [*(one for one in read_manifests(folder) if one.gguf != manifest.gguf), manifest])


def forget_download(folder: Path, gguf: str | None) -> None:
    _write(folder, [one for one in read_manifests(folder) if one.gguf != gguf])


def _write(folder: Path, manifests: list[Manifest]) -> None:
    if manifests:
        write_object(folder / MANIFEST_NAME, {"version": _VERSION, "downloads": [*map(asdict, manifests)]})
    else:
        (folder / MANIFEST_NAME).unlink(missing_ok=True)
