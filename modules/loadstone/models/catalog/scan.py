"""Lists the models under the model folders, and finds one by its name."""

import math
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from loadstone.errors import NotFoundError
from loadstone.files import whole_text
from loadstone.models.catalog.entry import ModelEntry
from loadstone.models.catalog.ollama import short_name
from loadstone.models.catalog.remotes import RemoteCatalog
from loadstone.models.catalog.support import why_unsupported
from loadstone.models.catalog.walk import Folder, Tree, walk
from loadstone.settings import Remote, Store
from loadstone.units import format_names

# Some network and cloud drives do not date their folders, so an unknown name now and then gets a full scan.
_FULL_SCAN_SECONDS = 60


class _Found(NamedTuple):
    entry: ModelEntry
    folder: Folder | None  # None on another server


class Catalog:
    """`scan` looks at every file. `find` looks at the model's own, and for an unknown name at each folder's date."""

    def __init__(
        self,
        roots: Sequence[Path],
        remotes: Sequence[Remote] = (),
        trusts_code: bool = False,
        stores: Sequence[Store] = (),
    ) -> None:
        self.roots, self._remotes = tuple(roots), RemoteCatalog(remotes)
        self._trusts_code, self._stores = trusts_code, stores
        self.has_added_loaders: Callable[[], object] = bool  # of extensions, which may open any type of model
        self._tree, self._scanned = Tree(), -math.inf
        self._last_named: tuple[Tree, object, list[_Found]] = self._tree, None, []  # and what they were made from
        self._walking = threading.Lock()  # only to replace the tree: a known model is found during a scan

    def scan(self) -> list[ModelEntry]:
        return self._sorted(self._refresh(fully=True))

    def entries(self) -> list[ModelEntry]:
        """As the last look at the disk found them."""
        return self._sorted(self._tree) if self._tree.roots else self.scan()

    def scan_by_root(self) -> dict[Path, list[ModelEntry]]:
        tree = self._refresh(fully=True)
        under: dict[Path, list[ModelEntry]] = {root: [] for root in tree.roots}
        for entry, folder in self._named(tree):
            if folder:
                under[tree.roots[folder.root]].append(entry)
        return under

    def set_roots(self, roots: Sequence[Path]) -> None:
        if tuple(roots) != self.roots:
            self.roots = tuple(roots)
            self._refresh()

    def includes(self, path: Path) -> bool:
        """Whether it is a model folder, or is listed under one."""
        real_path = Path(os.path.realpath(path))
        return any(listing.real_path == real_path for listing in self._refresh().listings.values())

    def find(self, name: str) -> ModelEntry | None:
        """Names are looked up, never joined to a path. A folder and its one model stand for each other."""
        wanted = whole_text(name).replace("\\", "/").removeprefix("./").rstrip("/")
        tree = self._tree
        found = self._match(tree, wanted)
        if not (found and self._is_in_place(tree, found, wanted)):
            found = self._match(self._refresh(), wanted)
        if found and found.folder and not found.folder.holds_unchanged(found.entry):
            found = self._match(self._refresh(changed=found.folder), wanted)
        if found:
            return found.entry
        # A server that is down lists nothing, and no other model may answer in its place.
        return next((entry for entry in self._remotes.entries() if entry.name == wanted.partition("/")[0]), None)

    def get(self, name: str) -> ModelEntry:
        if entry := self.find(name):
            return entry
        shown, names = whole_text(name[:200]), [entry.name for entry in self._sorted(self._tree)]
        near = _similar(shown, names) or names
        cure = f"Try {format_names(near)}." if near else "Download one in the Models tab."
        raise NotFoundError(f"There is no model named '{shown}' in the model folders. {cure}")

    def why_unsupported(self, config: Mapping[str, Any]) -> str | None:
        why = why_unsupported(config, self._trusts_code)
        return why if why and not self.has_added_loaders() else None

    def original_of(self, converted: ModelEntry) -> str | None:
        """The folder that FlexGen's `name-np` was made from, if that still has its config."""
        wanted, folders = converted.name.casefold().removesuffix("-np"), self._refresh().folders.values()
        return next((f.name for f in folders if f.name.casefold() == wanted and "config.json" in f.listing.files), None)

    def folder(self, name: str) -> Path | None:
        """Any folder under the model folders, by its name or its whole path, whether or not it holds a model."""
        tree, wanted = self._refresh(), name.rstrip("/")
        if not wanted:
            return None
        for spelling in _spellings(wanted, tree):
            for folder in tree.folders.values():
                if spelling in (folder.name, str(folder.listing.path)):
                    return folder.listing.path
        return next((listing.path for listing in tree.listings.values() if str(listing.path) == wanted), None)

    def _refresh(self, *, fully: bool = False, changed: Folder | None = None) -> Tree:
        with self._walking:
            listings = self._tree.listings
            if fully or (not changed and time.monotonic() - self._scanned > _FULL_SCAN_SECONDS):
                listings, self._scanned = {}, time.monotonic()
            elif changed:
                listings = {path: one for path, one in listings.items() if one.path != changed.listing.path}
            self._tree = walk(self.roots, self._tree, listings, self._stores)
            return self._tree

    def _is_in_place(self, tree: Tree, found: _Found, wanted: str) -> bool:
        """Whether no name has come or gone on the way to it, or in a model folder itself."""
        if found.folder is None:
            return True
        links = [link for link in tree.links if link.leads_to(wanted.removesuffix(":latest"))]
        listings = [tree.listings[root] for root in tree.roots]
        for folder in (found.folder, *(link.parent for link in links)):
            listings += folder.listings_below_root()
        return all(listing.has_same_names() for listing in listings)

    def _named(self, tree: Tree) -> list[_Found]:
        known_tree, known_basis, named = self._last_named
        basis = (remote := self._remotes.entries()), bool(self.has_added_loaders())
        if known_tree is not tree or known_basis != basis:
            self._last_named = tree, basis, (named := self._name_all(tree, remote))
        return named

    def _name_all(self, tree: Tree, remote: list[ModelEntry]) -> list[_Found]:
        named = {entry.name: _Found(entry, None) for entry in remote}
        for folder in tree.with_models:
            for entry in folder.models:
                if entry.checkpoint and (why := self.why_unsupported(entry.checkpoint.config)):
                    entry = replace(entry, problem=why)
                name, copy = entry.name, 1
                while name in named:  # the same name under two model folders
                    copy += 1
                    name = f"{entry.name} ({copy})"
                named[name] = _Found(entry if copy == 1 else replace(entry, name=name), folder)
        return list(named.values())

    def _sorted(self, tree: Tree) -> list[ModelEntry]:
        return sorted((found.entry for found in self._named(tree)), key=lambda entry: entry.name.casefold())

    def _match(self, tree: Tree, wanted: str) -> _Found | None:
        tests: tuple[Callable[[ModelEntry, str], bool], ...] = (
            lambda entry, name: entry.name == name,
            lambda entry, name: entry.name.casefold() == name.casefold(),
            lambda entry, name: entry.name.startswith(name + "/"),
            lambda entry, name: [f"{entry.name}/{file}" for file in entry.chosen[:2]] == [name],
        )
        named = self._named(tree)
        for name in _spellings(wanted, tree):
            for matches in tests:
                found = [one for one in named if matches(one.entry, name)]
                if len(found) == 1:
                    return found[0]
        return None


def _spellings(wanted: str, tree: Tree) -> list[str]:
    """As given, then as Ollama might mean it; and each with a link's name changed for its folder's own."""
    names, short = [], short_name(wanted)
    for name in dict.fromkeys([wanted, wanted.removesuffix(":latest"), short, f"{short}:latest"]):
        names.append(name)
        for link in tree.links:
            if link.leads_to(name):
                names.append((link.own_name + name.removeprefix(link.name)).lstrip("/"))
    return names


def _similar(wanted: str, names: list[str]) -> list[str]:
    """People misspell a name, or leave out its folders or its ending."""
    wanted = wanted.casefold().removesuffix(":latest")
    by_spelling: dict[str, list[str]] = {}
    for name in names:
        for spelling in {name.casefold(), *name.casefold().split("/")[-2:]}:
            by_spelling.setdefault(spelling, []).append(name)
    close = [name for spelling in get_close_matches(wanted, by_spelling) for name in by_spelling[spelling]]
    return list(dict.fromkeys(close + [name for name in names if wanted in name.casefold()]))
