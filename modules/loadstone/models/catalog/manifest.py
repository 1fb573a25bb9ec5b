"""The note that marks a folder's download as unfinished, and says how to resume it."""

from dataclasses import asdict, dataclass
from pathlib import Path

from loadstone.errors import BadFileError
from loadstone.files import read_object, write_object

MANIFEST_NAME = ".loadstone-download.json"
_VERSION = 1


@dataclass(frozen=True)
class Manifest:
    repository: str
    gguf: str | None  # the chosen file; None for a transformers folder
    files: list[str]


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_object(folder / MANIFEST_NAME, {"version": _VERSION, **asdict(manifest)})


def read_manifest(folder: Path) -> Manifest | None:
    try:
        stored = read_object(folder / MANIFEST_NAME)
        return Manifest(str(stored["repository"]), stored["gguf"], [str(name) for name in stored["files"]])
    except (BadFileError, KeyError, TypeError):
        return None  # the files then speak for themselves
