"""One folder's files, with what is needed to tell cheaply that they have changed."""

import logging
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from loadstone.formats.weight_files import choose_weights, one_for_each_tensor
from loadstone.models.catalog.manifest import MANIFEST_NAME

log = logging.getLogger(__name__)

_CLOCK_STEP_NS = 2 * 10**9  # FAT's, the coarsest


class Fingerprint(NamedTuple):
    size: int
    modified: int
    changed: int  # tells a replacement that kept the size and the date
    inode: int


def fingerprint(path: str | Path) -> Fingerprint | None:
    try:
        stat = os.stat(path)
    except OSError:
        return None
    return Fingerprint(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)


@dataclass(frozen=True)
class Listing:
    path: Path  # for a repository in a Hugging Face cache, its snapshot
    real_path: Path
    repository: str | None  # `org/name`, in such a cache
    files: dict[str, Fingerprint]
    folders: list[str]
    links: dict[str, int]  # the folders that are links, and when each link was made
    watched: dict[Path, Fingerprint | None]  # one of these changes when a name comes or goes
    settled: bool  # False if a further change could fall within the same tick of the disk's clock

    def has_same_names(self) -> bool:
        return self.settled and all(fingerprint(path) == seen for path, seen in self.watched.items())

    def has_same_contents(self, other: "Listing") -> bool:
        return self is other or (self.path, self.files) == (other.path, other.files)

    def has_same_files(self, names: Iterable[str]) -> bool:
        return all(fingerprint(self.path / name) == self.files.get(name) for name in names)


def list_folder(path: Path) -> Listing:
    watched, repository = {path: fingerprint(path)}, None
    if path.name.startswith("models--") and (path / "snapshots").is_dir():
        repository = path.name.removeprefix("models--").replace("--", "/")
        watched |= {part: fingerprint(part) for part in (path / "snapshots", path / "refs" / "main")}
        path = _snapshot(path)
    files, folders = _children(path, watched)
    if "config.json" in files and not choose_weights(files):
        _adopt_tensor_folder(path, files, folders, watched)
    now = time.time_ns()
    settled = all(abs(now - seen.modified) > _CLOCK_STEP_NS for seen in watched.values() if seen)
    links = {name: made for name in folders if (made := _link_made(path / name)) is not None}
    return Listing(path, Path(os.path.realpath(path)), repository, files, folders, links, watched, settled)


def _link_made(path: Path) -> int | None:
    try:
        os.readlink(path)  # unlike is_symlink, this knows Windows's junctions too
        return path.lstat().st_mtime_ns
    except (OSError, ValueError):
        return None


def _children(path: Path, watched: dict[Path, Fingerprint | None]) -> tuple[dict[str, Fingerprint], list[str]]:
    watched[path] = fingerprint(path)
    try:
        children = sorted(os.scandir(path), key=lambda child: child.name)
    except OSError as error:
        log.debug("%s cannot be listed: %s", path, error.strerror)
        return {}, []
    files, folders = {}, []
    for child in children:
        if child.name.startswith((".", "datasets--", "spaces--")) and child.name != MANIFEST_NAME:
            continue
        if (seen := fingerprint(child.path)) is None:
            watched[path / child.name] = None  # a broken link mends when its drive is plugged in
        elif _is_folder(child):
            folders.append(child.name)
        else:
            files[child.name] = seen
    return files, folders


def _is_folder(child: os.DirEntry[str]) -> bool:
    try:
        return child.is_dir()
    except OSError:
        return False


def _adopt_tensor_folder(
    path: Path, files: dict[str, Fingerprint], folders: list[str], watched: dict[Path, Fingerprint | None]
) -> None:
    """If one subfolder holds this config's weights, as a file for each tensor, they count as this folder's files."""
    inner = {name: _children(path / name, watched)[0] for name in folders}
    found = [name for name, held in inner.items() if one_for_each_tensor(held) and "config.json" not in held]
    if len(found) == 1:
        (name,) = found
        folders.remove(name)
        files |= {f"{name}/{file}": inner[name][file] for file in one_for_each_tensor(inner[name])}


def _snapshot(repository: Path) -> Path:
    """The revision that a Hugging Face cache calls main, or else its newest."""
    snapshots = repository / "snapshots"
    try:
        revisions = sorted(snapshots.iterdir(), key=lambda path: path.stat().st_mtime, reverse=True)
        reference = repository / "refs" / "main"
        main = reference.read_text(errors="replace").strip() if reference.is_file() else None
    except OSError:
        return snapshots
    return next((path for path in revisions if path.name == main), revisions[0] if revisions else snapshots)
