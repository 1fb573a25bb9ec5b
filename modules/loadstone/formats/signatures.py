"""Says what a file really is, when it is not what its name claims."""

from pathlib import Path

from loadstone.errors import BadFileError

_LFS_POINTER = b"version https://git-lfs"
_OLD_GGML = (b"lmgg", b"fmgg", b"tjgg")


def first_bytes(path: Path, count: int = 64) -> bytes:
    with path.open("rb") as file:
        return file.read(count)


def is_lfs_pointer(start: bytes) -> bool:
    return start.startswith(_LFS_POINTER)


def is_old_ggml(start: bytes) -> bool:
    return start.startswith(_OLD_GGML)


def wrong_kind(path: Path, expected: str) -> BadFileError:
    start = first_bytes(path)
    if not start:
        what = "is empty. Download it again."
    elif is_lfs_pointer(start):
        what = "is a Git LFS pointer, not the weights themselves. Run `git lfs pull`, or download the model again."
    elif start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        what = "is a web page, not a model. Download the file itself, not the page that shows it."
    else:
        what = f"is not a {expected} file, or its start is damaged. Download it again."
    return BadFileError(f"{path.name} {what}")


def truncated(path: Path, needed: int) -> BadFileError:
    return BadFileError(
        f"{path.name} is cut short: it has {path.stat().st_size:,} bytes and its header calls for {needed:,}. "
        "Download it again."
    )
