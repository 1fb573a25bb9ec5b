"""Keeps the data folder from the machine's other accounts."""

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

from loadstone.errors import LoadstoneError

# What holds people's text, or tells of it.
_FOLDERS = ("people", "characters", "presets", "training", "lab", "extensions", "cache")
_FILES = ("chats.*", "settings.json")
_OWNER_ONLY = 0o700


def make_private(data_dir: Path) -> None:
    """Makes the folder if need be. Closing it closes all that is in it, whatever the umask."""
    try:
        data_dir.mkdir(_OWNER_ONLY, parents=True, exist_ok=True)
        if sys.platform == "win32":  # there, mkdir has given it an access list, and chmod cannot
            return
        if _belongs_to_others(data_dir):
            _make_private_inside(data_dir)
        else:
            _close(data_dir)
    except OSError as error:
        raise LoadstoneError(
            f"The data folder {data_dir} cannot be made: {error.strerror}. Choose another --data-dir."
        ) from None
    # Also what is in it, which may be a link to elsewhere, or be copied out with its mode.
    for pattern in (*_FOLDERS, *_FILES):
        for path in data_dir.glob(pattern):
            _close(path)


def _belongs_to_others(folder: Path) -> bool:
    """Such as a container's volume, or /tmp."""
    facts = folder.stat()
    return facts.st_uid != os.geteuid() or bool(facts.st_mode & stat.S_ISVTX)


def _make_private_inside(data_dir: Path) -> None:
    for name in _FOLDERS:
        (data_dir / name).mkdir(_OWNER_ONLY, exist_ok=True)
    if not (chats := data_dir / "chats.db").exists():
        chats.touch(0o600)  # SQLite gives its journal the same mode


def _close(path: Path) -> None:
    with suppress(OSError):  # another account's, or on a file system with no modes
        if (mode := stat.S_IMODE(path.stat().st_mode)) & 0o077:
            path.chmod(mode & ~0o077)
