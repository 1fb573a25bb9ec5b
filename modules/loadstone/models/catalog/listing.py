"""One folder's files, with what is needed to tell cheaply that they have changed."""

import logging
import os
import re
import time
from collections import ChainMap
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from loadstone.formats.sentence_transformers import MODULES_FILE, is_step_folder
from loadstone.formats.weight_files import choose_weights, one_for_each_tensor
from loadstone.models.catalog.manifest import MANIFEST_NAME

log = logging.getLogger(__name__)

_CLOCK_STEP_NS = 2 * 10**9  # FAT's, the coarsest
OLLAMA_MANIFESTS = ("manifests", "manifests-v2")  # later versions write the second
_OLLAMA_BLOB = re.compile("sha256-[0-9a-fA-F]{64}")  # and not a part of one that is being pulled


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
    ollama_files: dict[str, Fingerprint]  # if it is Ollama's store, the manifests and the blobs by their paths in it
    links: dict[str, int]  # the folders that are links, and when each link was made
    watched: dict[Path, Fingerprint | None]  # one of these changes when a name comes or goes
    settled: bool  # False if a further change could fall within the same tick of the disk's clock

    def has_same_names(self) -> bool:
        return self.settled and all(fingerprint(path) == seen for path, seen in self.watched.items())

    def has_same_contents(self, other: "Listing") -> bool:
        return self is other or all(
            getattr(self, part) == getattr(other, part) for part in ("path", "files", "ollama_files")
        )

    def has_same_files(self, names: Iterable[str]) -> bool:
        known = ChainMap(self.files, self.ollama_files)
        return all(fingerprint(self.path / name) == known.get(name) for name in names)


def list_folder(path: Path) -> Listing:
    watched, repository = {path: fingerprint(path)}, None
    if path.name.startswith("models--") and (path / "snapshots").is_dir():
        repository = path.name.removeprefix("models--").replace("--", "/")
        watched |= {part: fingerprint(part) for part in (path / "snapshots", path / "refs" / "main")}
        path = _snapshot(path)
    files, folders = _children(path, watched)
    if "config.json" in files and not choose_weights(files):
        _adopt_tensor_folder(path, files, folders, watched)
    ollama_files = _take_ollama_store(path, folders, watched)
    if MODULES_FILE in files:  # its steps and its copies for other programs have configs too, and are no models
        folders = [name for name in folders if not (is_step_folder(name) or name in ("onnx", "openvino"))]
    now = time.time_ns()
    settled = all(abs(now - seen.modified) > _CLOCK_STEP_NS for seen in watched.values() if seen)
    links = {name: made for name in folders if (made := _link_made(path / name)) is not None}
    return Listing(
        path, Path(os.path.realpath(path)), repository, files, folders, ollama_files, links, watched, settled
    )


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


def _take_ollama_store(
    path: Path, folders: list[str], watched: dict[Path, Fingerprint | None]
) -> dict[str, Fingerprint]:
    """Its folders are taken out of `folders`, as a blob is no model without its manifest."""
    if "blobs" not in folders or not (level := [name for name in OLLAMA_MANIFESTS if name in folders]):
        return {}
    folders[:] = [name for name in folders if name not in ("blobs", *level)]
    for _ in ("host", "namespace", "model"):
        level = [f"{name}/{child}" for name in level for child in _children(path / name, watched)[1]]
    found = {f"{name}/{tag}": seen for name in level for tag, seen in _children(path / name, watched)[0].items()}
    blobs = _children(path / "blobs", watched)[0]
    return found | {f"blobs/{name}": seen for name, seen in blobs.items() if _OLLAMA_BLOB.fullmatch(name)}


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
