"""Finds the models under the model folders."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from itertools import islice
from pathlib import Path

from loadstone.catalog.entry import ModelEntry
from loadstone.catalog.folders import describe_weights
from loadstone.catalog.gguf_files import describe_gguf, part_names
from loadstone.catalog.manifest import MANIFEST_NAME, Manifest, read_manifest
from loadstone.catalog.remotes import RemoteCatalog
from loadstone.catalog.weight_files import choose_weights, lone_files, one_for_each_tensor
from loadstone.errors import NotFoundError
from loadstone.formats.gguf_header import GGUF_MAGIC
from loadstone.formats.signatures import first_bytes, is_old_ggml
from loadstone.settings import Remote
from loadstone.units import format_names

log = logging.getLogger(__name__)

_REPOSITORY = re.compile(r"[\w.-]+/[\w.-]+")
_NEVER_GGUF = (".json", ".txt", ".md", ".safetensors", ".py", ".jinja", ".model", ".part", ".incomplete")

Listing = dict[str, tuple[int, int]]  # file name -> size, time of change


@dataclass(frozen=True)
class _Folder:
    name: str  # "" for a model folder itself
    path: Path
    files: Listing


class Catalog:
    """Every call looks at the disk. Headers are read again only in folders that changed."""

    def __init__(self, roots: Sequence[Path], remotes: Sequence[Remote] = ()) -> None:
        self.roots, self._remotes = tuple(roots), RemoteCatalog(remotes)
        self._known: dict[tuple[str, Path], tuple[Listing, list[ModelEntry]]] = {}

    def scan(self) -> list[ModelEntry]:
        known, visited = {}, set[Path]()
        entries = {entry.name: entry for entry in self._remotes.entries()}
        for root in self.roots:
            for folder in _walk(root, "", visited):
                key = folder.name, folder.path
                files, found = self._known.get(key, (None, []))
                if files != folder.files:
                    found = _describe(folder)
                known[key] = folder.files, found
                for entry in found:
                    name, copy = entry.name, 1
                    while name in entries:  # the same name under two model folders
                        copy += 1
                        name = f"{entry.name} ({copy})"
                    entries[name] = replace(entry, name=name)
        self._known = known
        return sorted(entries.values(), key=lambda entry: entry.name.casefold())

    def find(self, name: str) -> ModelEntry | None:
        """Names are looked up, never joined to a path. A folder and its one model stand for each other."""
        wanted = name.replace("\\", "/").removeprefix("./").rstrip("/")
        entries = self.scan()
        tests: tuple[Callable[[ModelEntry], bool], ...] = (
            lambda entry: entry.name == wanted,
            lambda entry: entry.name.casefold() == wanted.casefold(),
            lambda entry: entry.name.startswith(wanted + "/"),
            lambda entry: [f"{entry.name}/{file}" for file in entry.chosen[:2]] == [wanted],
        )
        for matches in tests:
            found = [entry for entry in entries if matches(entry)]
            if len(found) == 1:
                return found[0]
        # A server that is down lists nothing, and no other model may answer in its place.
        return next((e for e in entries if e.kind == "remote" and e.name == wanted.partition("/")[0]), None)

    def get(self, name: str) -> ModelEntry:
        if entry := self.find(name):
            return entry
        names = [entry.name for entry in self.scan()]
        near = get_close_matches(name[:200], names) or names
        cure = f"Try {format_names(near)}." if near else "Download one in the Models tab."
        raise NotFoundError(f"There is no model named '{name}' in the model folders. {cure}")

    def original_of(self, converted: ModelEntry) -> str | None:
        """The folder that FlexGen's `name-np` was made from, if that still has its config."""
        wanted, visited = converted.name.casefold().removesuffix("-np"), set[Path]()
        folders = (folder for root in self.roots for folder in _walk(root, "", visited))
        return next((f.name for f in folders if f.name.casefold() == wanted and "config.json" in f.files), None)

    def folder(self, name: str) -> Path | None:
        """Any folder under the model folders, by its name or its whole path, whether or not it holds a model."""
        visited = set[Path]()
        folders, wanted = (f for root in self.roots for f in _walk(root, "", visited)), name.rstrip("/")
        return next((folder.path for folder in folders if wanted and wanted in (folder.name, str(folder.path))), None)


def _walk(path: Path, name: str, visited: set[Path]) -> Iterator[_Folder]:
    if path.name.startswith("models--") and (path / "snapshots").is_dir():
        name, path = path.name.removeprefix("models--").replace("--", "/"), _snapshot(path)
    real = Path(os.path.realpath(path))
    if real in visited:
        return
    visited.add(real)
    try:
        children = sorted(os.scandir(path), key=lambda child: child.name)
    except OSError as error:
        log.debug("%s cannot be listed: %s", path, error.strerror)
        return
    files, folders = {}, []
    for child in children:
        if child.name.startswith((".", "datasets--", "spaces--")) and child.name != MANIFEST_NAME:
            continue
        try:
            if child.is_dir():
                folders.append(child.name)
            else:
                files[child.name] = child.stat().st_size, child.stat().st_mtime_ns
        except OSError:  # a broken link, or a file that has just gone: the model that needs it names it
            continue
    if inner := _tensor_folder(path, files, folders):
        folders.remove(inner.name)
        files |= {f"{inner.name}/{file}": inner.files[file] for file in one_for_each_tensor(inner.files)}
    yield _Folder(name, path, files)
    for folder in folders:
        yield from _walk(path / folder, f"{name}/{folder}".lstrip("/"), visited)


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


def _describe(folder: _Folder) -> list[ModelEntry]:
    own_name = folder.name or folder.path.name
    manifest = read_manifest(folder.path) if MANIFEST_NAME in folder.files else None
    ggufs = [name for name in folder.files if _is_gguf(folder.path / name)]
    others = folder.files.keys() - set(ggufs)
    entries = []
    for first in sorted({part_names(name)[0] for name in ggufs}):
        name, path = f"{folder.name}/{first}".lstrip("/"), folder.path / first
        entries.append(_readable(partial(describe_gguf, name, path), ModelEntry(name, path, "gguf")))
    if not (manifest and not manifest.gguf):
        entries += _describe_weights(folder, others, has_ggufs=bool(ggufs))
    repository = own_name if _REPOSITORY.fullmatch(own_name) else None
    entries = [replace(entry, repository=repository) for entry in entries]
    if manifest:
        unfinished = _unfinished(own_name, folder.path, manifest)
        entries = [entry for entry in entries if entry.name != unfinished.name] + [unfinished]
    return entries


def _describe_weights(folder: _Folder, names: set[str], has_ggufs: bool) -> list[ModelEntry]:
    def describe(name: str, chosen: list[str]) -> ModelEntry:
        blank = ModelEntry(name, folder.path, "safetensors")
        return _readable(partial(describe_weights, name, folder.path, chosen), blank)

    main, lone, has_config = choose_weights(names), lone_files(names), "config.json" in names
    if not has_config and len(main) == 1 and main[0] in lone:  # a file on its own goes by its own name
        main = []
    entries = [describe(f"{folder.name}/{file}".lstrip("/"), [file]) for file in lone if file not in main]
    if main:  # beside it lie all sorts of files, and only quantized copies are models of their own
        entries = [entry for entry in entries if entry.kind != "float"]
    if main or (has_config and not entries and not has_ggufs):
        entries.append(describe(folder.name or folder.path.name, main))
    return entries


def _tensor_folder(path: Path, files: Listing, folders: list[str]) -> _Folder | None:
    """The one subfolder that holds this config's weights, as one file for each tensor."""
    if "config.json" not in files or choose_weights(files):
        return None
    seen = {Path(os.path.realpath(folder)) for folder in (path, *path.parents)}  # a link may lead back up
    found = [inner for name in folders for inner in islice(_walk(path / name, name, seen), 1)]
    found = [inner for inner in found if one_for_each_tensor(inner.files) and "config.json" not in inner.files]
    return found[0] if len(found) == 1 else None


def _is_gguf(path: Path) -> bool:
    if path.suffix.lower() == ".gguf":
        return True
    if path.suffix.lower() in _NEVER_GGUF or not path.is_file():
        return False
    try:
        start = first_bytes(path, 4)
    except OSError:
        return False
    return start == GGUF_MAGIC or is_old_ggml(start)


def _readable(describe: Callable[[], ModelEntry], blank: ModelEntry) -> ModelEntry:
    try:
        return describe()
    except OSError as error:
        return replace(blank, problem=f"It cannot be read: {error}. Check the files' permissions.")


def _unfinished(name: str, folder: Path, manifest: Manifest) -> ModelEntry:
    missing = [file for file in manifest.files if not (folder / file).is_file()] or ["the last check"]
    return ModelEntry(
        f"{name}/{manifest.gguf}" if manifest.gguf else name,
        folder / (manifest.gguf or ""),
        "gguf" if manifest.gguf else "safetensors",
        problem=f"The download is not finished. Still to come: {format_names(missing)}.",
        incomplete=True,
        repository=manifest.repository,
    )
