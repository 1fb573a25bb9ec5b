"""Walks the model folders, and reads again only what has changed since the last walk."""

import heapq
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from loadstone.files import whole_text
from loadstone.models.catalog.contents import models_in
from loadstone.models.catalog.entry import ModelEntry
from loadstone.models.catalog.gguf_files import part_names
from loadstone.models.catalog.listing import Listing, list_folder
from loadstone.models.catalog.places import app_at
from loadstone.settings import Store


@dataclass(frozen=True)
class Folder:
    name: str  # "" for a model folder itself
    listing: Listing
    models: list[ModelEntry]
    root: int  # which model folder it is under
    parent: "Folder | None" = field(repr=False)

    def listings_below_root(self) -> list[Listing]:
        return [self.listing, *self.parent.listings_below_root()] if self.parent else []

    def holds_unchanged(self, entry: ModelEntry) -> bool:
        """A GGUF stands alone, so the files beside it need no look."""
        if sources := entry.modelfile.sources:
            return self.listing.has_same_files(path.relative_to(self.listing.path).as_posix() for path in sources)
        own_files = part_names(entry.path.name) if entry.kind == "gguf" else self.listing.files
        return self.listing.has_same_files(own_files)


@dataclass(frozen=True)
class Link:
    """A second way to a folder that is listed under its own name."""

    name: str
    own_name: str
    parent: Folder

    def leads_to(self, name: str) -> bool:
        return name == self.name or name.startswith(self.name + "/")


@dataclass(frozen=True)
class Tree:
    """What one walk found. Each folder is there once, however many links lead to it."""

    roots: tuple[Path, ...] = ()
    folders: dict[Path, Folder] = field(default_factory=dict)  # by the path that led there
    links: list[Link] = field(default_factory=list)
    listings: dict[Path, Listing] = field(default_factory=dict)
    with_models: list[Folder] = field(default_factory=list)


def walk(roots: Sequence[Path], earlier: Tree, trusted: dict[Path, Listing], stores: Sequence[Store]) -> Tree:
    """The `trusted` listings are used again if no name has come or gone in them."""
    return _Walk(roots, earlier, trusted, stores).run()


class _Walk:
    def __init__(
        self, roots: Sequence[Path], earlier: Tree, trusted: dict[Path, Listing], stores: Sequence[Store]
    ) -> None:
        self._earlier, self._trusted, self._tree, self._stores = earlier, trusted, Tree(tuple(roots)), stores
        self._names: dict[Path, str] = {}  # by real path
        self._links: list[tuple[int, Path, str]] = []  # a heap of (time made, link, name)
        self._parents: dict[Path, Folder] = {}

    def run(self) -> Tree:
        for number, root in enumerate(self._tree.roots):
            self._visit(root, "", number, None)
        # Links come last, and the oldest first, so that a new one never takes a model's name.
        while self._links:
            _, link, name = heapq.heappop(self._links)
            self._visit(link, name, self._parents[link].root, self._parents[link])
        holders = (folder for folder in self._tree.folders.values() if folder.models)
        self._tree.with_models.extend(sorted(holders, key=lambda folder: folder.root))
        return self._tree

    def _visit(self, path: Path, name: str, root: int, parent: Folder | None) -> None:
        listing = self._list(path)
        name = listing.repository or name
        if (own_name := self._names.get(listing.real_path)) is not None:
            if parent and name != own_name:
                self._tree.links.append(Link(whole_text(name), whole_text(own_name), parent))
            return
        self._names[listing.real_path] = name
        if listing.repository:  # or a link to the repository would list its blobs
            self._names[Path(os.path.realpath(path))] = name
        folder = self._tree.folders[path] = Folder(name, listing, self._models(path, name, listing), root, parent)
        for child in listing.folders:
            child_path, child_name = listing.path / child, f"{name}/{child}".lstrip("/")
            if child in listing.links:
                self._parents[child_path] = folder
                heapq.heappush(self._links, (listing.links[child], child_path, child_name))
            else:
                self._visit(child_path, child_name, root, folder)

    def _list(self, path: Path) -> Listing:
        listing = self._trusted.get(path)
        if listing is None or not listing.has_same_names():
            listing = list_folder(path)
        self._tree.listings[path] = listing
        return listing

    def _models(self, path: Path, name: str, listing: Listing) -> list[ModelEntry]:
        known = self._earlier.folders.get(path)
        if known and known.name == name and known.listing.has_same_contents(listing):
            return known.models
        return models_in(listing, name, app_at(listing.real_path, self._stores))
