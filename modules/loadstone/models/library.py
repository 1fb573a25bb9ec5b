"""Deletes, renames and copies the models on disk. Another app's store is only ever read."""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from loadstone.errors import BusyError, ForbiddenError, LoadstoneError
from loadstone.files import safe_file_name
from loadstone.jobs import Jobs
from loadstone.models.catalog.belongings import Belongings, belongings, download_folder
from loadstone.models.catalog.entry import ModelEntry
from loadstone.models.catalog.gguf_files import part_names
from loadstone.models.catalog.manifest import forget_download
from loadstone.models.downloads import DownloadJob
from loadstone.models.manager import ModelManager
from loadstone.people import require_admin
from loadstone.units import MIB, format_names

_SMALL = 16 * MIB  # such a file may be edited, so a copy of it is a real one


@dataclass(frozen=True)
class Deletion:
    """What deleting a model does."""

    entry: ModelEntry
    paths: tuple[Path, ...]  # its own files, or the one link that leads to them
    converted: tuple[Path, ...]  # its copies in the cache of repacked weights
    kept: tuple[str, ...]  # the names of what stays in its folder, or is shared with other models
    size: int  # the bytes that come back, which leaves out what a link still holds
    is_link: bool  # the weights lie elsewhere, and stay there


class ModelLibrary:
    """It keeps no state. Every change is for administrators."""

    def __init__(self, manager: ModelManager, jobs: Jobs) -> None:
        self._manager, self._catalog, self._jobs = manager, manager.catalog, jobs

    def deletion(self, name: str) -> Deletion:
        """It only reads, for a confirmation to show. It raises whatever `delete` would."""
        entry, entries, files = self._changeable(name, "delete")
        if files.is_alone and _is_link(files.folder):
            return Deletion(entry, (files.folder,), (), (), 0, is_link=True)
        if not (files.own or entry.incomplete) or (not files.own and (files.folder / "config.json").is_file()):
            raise LoadstoneError(f"{entry.name} has no model's files. If it is not wanted, delete {files.folder}.")
        _refuse_if_linked_to(entry, entries, files.own, "Delete that first")
        converted = tuple(path for path in self._converted(entry.name) if path.is_file())
        kept = [path.name for path in files.shared if path == entry.projector]
        if files.is_alone:
            going = {path.relative_to(files.folder).parts[0] for path in files.own if files.folder in path.parents}
            kept += sorted(name for name in os.listdir(files.folder) if name not in going and ".loadstone-" not in name)
        is_link = bool(entry.files) and all(map(_is_link, entry.files))
        return Deletion(entry, files.own, converted, tuple(kept), _freed((*files.own, *converted)), is_link)

    def delete(self, name: str) -> Deletion:
        """It is unloaded first, and its remembered options are forgotten."""
        deletion = self.deletion(name)
        entry, home = deletion.entry, download_folder(deletion.entry)
        self._manager.unload(entry.name)
        with _explained(entry, "deleted"):
            for path in (*deletion.paths, *deletion.converted):
                path.unlink(missing_ok=True)
            if entry.incomplete:
                forget_download(home, None if entry.path == home else entry.path.relative_to(home).as_posix())
        self._remove_empty([*(path.parent for path in deletion.paths), home])
        self._manager.remembered.forget(entry.name)
        self._catalog.scan()
        return deletion

    def rename(self, name: str, new_name: str) -> ModelEntry:
        """Moves its files within their model folder. The current model is loaded again under its new name."""
        entry, entries, files = self._changeable(name, "rename")
        root = self._root_of(entry)
        if new_name.strip() == entry.name:
            return entry
        if entry.problem:
            raise LoadstoneError(f"{entry.name} cannot be renamed as it is. {entry.problem}")
        target = root / _checked(new_name)
        if files.is_alone and entry.path == files.folder and not target.is_relative_to(files.folder):
            moves, copies, main = {files.folder: target}, {}, target
        else:
            places, main = _places(entry, files, target, root, keeps_ending=True)
            moves = {path: place for path, place in places.items() if path in files.own and path != place}
            copies = {path: place for path, place in places.items() if path in files.shared and path != place}
        self._refuse_if_taken(entry, entries, target, root, moves | copies)
        _refuse_if_linked_to(entry, entries, files.own, "That link would break")
        was_current = (current := self._manager.current) is not None and current.name == entry.name
        converted = self._converted(entry.name)
        self._manager.unload(entry.name)
        try:
            entry = self._arrange(old := entry, moves, copies, main)
            self._manager.remembered.rename(old.name, entry.name)
            with suppress(OSError):  # they are named for their source's path, and take minutes to make again
                for before, after in zip(converted, self._converted(entry.name), strict=False):
                    before.replace(after)
        finally:
            if was_current:
                self._manager.in_background(
                    f"Loading {entry.name}", partial(self._manager.load_within, name=entry.name)
                )
        return entry

    def copy(self, name: str, new_name: str) -> ModelEntry:
        """A second name, in the first model folder, with the same options. On the same disk it takes no room."""
        require_admin("copy a model")
        entries, entry, root = self._catalog.scan(), self._catalog.get(name), self._catalog.roots[0]
        if entry.store == "Ollama":  # its system prompt and parameters would stay behind
            raise ForbiddenError(f"{entry.name} belongs to Ollama. Copy it with Ollama, and the copy is listed here.")
        if entry.kind == "remote" or entry.problem:
            raise LoadstoneError(f"{entry.name} cannot be copied. {entry.problem or 'It is on another server.'}")
        target = root / _checked(new_name)
        places, main = _places(entry, belongings(entry, entries, self._catalog.roots), target, root, keeps_ending=False)
        places = {path: place for path, place in places.items() if path != place or path != entry.projector}
        self._refuse_if_taken(None, entries, target, root, places)
        copied = self._arrange(entry, {}, places, main)
        self._manager.remembered.copy(entry.name, copied.name)
        return copied

    def _changeable(self, name: str, verb: str) -> tuple[ModelEntry, list[ModelEntry], Belongings]:
        require_admin(f"{verb} a model")
        entries, entry = self._catalog.scan(), self._catalog.get(name)
        if entry.kind == "remote":
            raise ForbiddenError(f"{entry.name} is on another server. {verb.title()} it there.")
        if entry.store:
            raise ForbiddenError(f"{entry.name} belongs to {entry.store}, whose files Loadstone leaves as they are.")
        for job in self._jobs.all():
            is_its_download = isinstance(job, DownloadJob) and job.repository == entry.repository and job.has_begun
            if job.running and (is_its_download or job.queue == "machine"):  # training and the lab read models' files
                raise BusyError(f"{job.title} is not finished, and may need its files. Wait for it, or cancel it.")
        return entry, entries, belongings(entry, entries, self._catalog.roots)

    def _root_of(self, entry: ModelEntry) -> Path:
        return next(root for root in self._catalog.roots if entry.path.is_relative_to(root))

    def _converted(self, name: str) -> list[Path]:
        try:
            return [one.path for one in self._manager.preview(name, "llama.cpp", {"draft_model": None}).conversions]
        except LoadstoneError:
            return []

    def _refuse_if_taken(
        self, entry: ModelEntry | None, entries: Sequence[ModelEntry], target: Path, root: Path,
        places: Mapping[Path, Path],
    ) -> None:  # fmt: skip
        wanted = target.relative_to(root).as_posix()
        for other in entries:
            if entry is None or other.name != entry.name:
                if other.name.casefold() == wanted.casefold():
                    raise LoadstoneError(f"There is a model named {other.name} already. Choose another name.")
                if other.store and wanted.startswith(f"{other.name}/"):
                    raise ForbiddenError(f"{other.name} belongs to {other.store}. Choose another name.")
        for path, place in places.items():
            # A disk that ignores case finds the file itself under its new name.
            is_respelt = entry and str(path).casefold() == str(place).casefold() and _is_same(path, place)
            if os.path.lexists(place) and not is_respelt:
                raise LoadstoneError(f"{place} is there already. Choose another name.")

    def _arrange(
        self, entry: ModelEntry, moves: Mapping[Path, Path], copies: Mapping[Path, Path], main: Path
    ) -> ModelEntry:
        """All of it or, if the result is not the same model, none."""
        try:
            with _explained(entry, "given that name"), ExitStack() as undo:
                for path, place in copies.items():
                    place.parent.mkdir(parents=True, exist_ok=True)
                    undo.callback(place.unlink, missing_ok=True)
                    _duplicate(path, place)
                for path, place in moves.items():
                    place.parent.mkdir(parents=True, exist_ok=True)
                    _move(path, place)
                    undo.callback(_move, place, path)
                found = [one for one in self._catalog.scan() if one.path == main and one.size == entry.size]
                if not found or found[0].problem or found[0].store or found[0].sees != entry.sees:
                    raise LoadstoneError(f"{entry.name} would not work as it does under that name. Choose another.")
                undo.pop_all()
                return found[0]
        finally:
            self._remove_empty(path.parent for path in (*moves, *moves.values(), *copies.values()))

    def _remove_empty(self, folders: Iterable[Path]) -> None:
        for folder in sorted({*folders}, reverse=True):
            with suppress(OSError):
                while any(root in folder.parents for root in self._catalog.roots) and folder not in self._catalog.roots:
                    folder.rmdir()
                    folder = folder.parent


def _checked(name: str) -> Path:
    parts = name.strip().removesuffix(":latest").split("/")
    for part in parts:
        spelt = part if os.name == "nt" else part.replace(":", "_")  # as in Ollama's name:tag
        if safe_file_name(spelt) != spelt or part.startswith(("models--", "datasets--", "spaces--")):
            raise LoadstoneError(
                f"'{name[:200]}' cannot be a model's name. Use letters, digits, dots and dashes, with / for a folder."
            )
    return Path(*parts)


def _places(
    entry: ModelEntry, files: Belongings, target: Path, root: Path, *, keeps_ending: bool
) -> tuple[dict[Path, Path], Path]:
    """Where each file goes, and the model's path afterwards. One that needs other files beside it gets a folder."""
    if entry.kind != "gguf" and not (len(entry.chosen) == 1 and entry.name.endswith(entry.chosen[0])):
        return {path: target / path.relative_to(files.folder) for path in (*files.own, *files.shared)}, target
    first = entry.files[0]
    beside = [path for path in (*files.companions, *files.shared) if entry.kind != "gguf" or path == entry.projector]
    ending, is_split = first.suffix if first.suffix[1:].isalpha() else "", len(entry.files) > 1
    names_a_file = bool(ending) and target.name.lower().endswith(ending.lower())
    if not (beside or is_split):
        place = target if names_a_file or (entry.kind == "gguf" and not keeps_ending) else Path(f"{target}{ending}")
    elif not names_a_file:
        place = target / first.name
    else:
        place = root / target.stem / target.name if beside and target.parent == root else target
    if is_split and len(part_names(place.name)) != len(entry.files):
        place = place.with_name(f"{place.stem}-00001-of-{len(entry.files):05}{ending}")
    parts = part_names(place.name) if is_split else [place.name]
    places = {path: place.with_name(part) for path, part in zip(entry.files, parts, strict=True)}
    if place.parent != files.folder:
        for path in (*files.companions, *beside):
            places[path] = place.parent / (path.relative_to(files.folder) if path != entry.projector else path.name)
    return places, place if entry.kind == "gguf" else place.parent


def _refuse_if_linked_to(entry: ModelEntry, entries: Sequence[ModelEntry], paths: Sequence[Path], cure: str) -> None:
    real = {path.resolve() for path in paths if not path.is_symlink()}
    linked = [
        other.name
        for other in entries
        if other.name != entry.name and any(path.is_symlink() and path.resolve() in real for path in other.files)
    ]
    if linked:
        raise LoadstoneError(f"{format_names(linked)} is a link to the files of {entry.name}. {cure}.")


def _is_link(path: Path) -> bool:
    try:
        os.readlink(path)  # unlike is_symlink, this knows Windows's junctions too
    except (OSError, ValueError):
        return False
    return True


def _is_same(path: Path, other: Path) -> bool:
    return other.name not in os.listdir(other.parent) and path.samefile(other) if other.exists() else False


def _freed(paths: Iterable[Path]) -> int:
    stats = [path.lstat() for path in paths if not _is_link(path)]
    return sum(stat.st_size for stat in stats if stat.st_nlink == 1)


def _move(path: Path, place: Path) -> None:
    if path.is_symlink() and path.parent != place.parent:  # a relative one would lead nowhere from its new folder
        place.symlink_to(path.resolve(), target_is_directory=path.is_dir())
        path.unlink()
    else:
        path.rename(place)


def _duplicate(path: Path, place: Path) -> None:
    if path.stat().st_size > _SMALL:
        with suppress(OSError):  # another disk, or one that has no hard links
            place.hardlink_to(path.resolve())
            return
    shutil.copyfile(path, place)


@contextmanager
def _explained(entry: ModelEntry, what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LoadstoneError(f"{entry.name} could not be {what}: {error.strerror} ({error.filename}).") from None
