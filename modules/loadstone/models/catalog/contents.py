"""Which models a folder's files make up."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from loadstone.files import whole_text
from loadstone.formats.gguf_header import GGUF_MAGIC
from loadstone.formats.signatures import first_bytes, is_old_ggml
from loadstone.formats.weight_files import choose_weights, lone_files
from loadstone.models.catalog.entry import ModelEntry
from loadstone.models.catalog.folders import describe_weights
from loadstone.models.catalog.gguf_files import describe_gguf, part_names
from loadstone.models.catalog.listing import Listing
from loadstone.models.catalog.manifest import MANIFEST_NAME, Manifest, read_manifests
from loadstone.models.catalog.ollama import describe_store
from loadstone.models.catalog.projectors import with_projectors
from loadstone.settings import App
from loadstone.units import format_names

_REPOSITORY = re.compile(r"[\w.-]+/[\w.-]+")
_NEVER_GGUF = (".json", ".txt", ".md", ".safetensors", ".py", ".jinja", ".model", ".part", ".incomplete")


def models_in(folder: Listing, folder_name: str, store: App | None) -> list[ModelEntry]:
    """`folder_name` is empty for a model folder itself."""
    own_name = folder_name or folder.path.name
    manifests = read_manifests(folder.path) if MANIFEST_NAME in folder.files else []
    ggufs = [name for name in folder.files if _is_gguf(folder.path / name)]
    others = folder.files.keys() - set(ggufs)
    entries = []
    for first in sorted({part_names(name)[0] for name in ggufs}):
        name, path = f"{folder_name}/{first}".lstrip("/"), folder.path / first
        entries.append(_readable(partial(describe_gguf, name, path), ModelEntry(name, path, "gguf")))
    entries = with_projectors(entries)
    if all(manifest.gguf for manifest in manifests):
        entries += _describe_weights(folder, folder_name, others, has_ggufs=bool(ggufs))
    repository = own_name if _REPOSITORY.fullmatch(own_name) else None
    entries = [replace(entry, repository=repository) for entry in entries]
    for manifest in manifests:
        unfinished = _unfinished(own_name, folder.path, manifest)
        entries = [entry for entry in entries if entry.name != unfinished.name] + [unfinished]
    entries = [replace(entry, store=store) for entry in entries]
    of_ollama = [name for name in folder.ollama_files if not name.startswith("blobs/")]
    return [_printable(entry) for entry in (*entries, *describe_store(folder.path, of_ollama))]


def _printable(entry: ModelEntry) -> ModelEntry:
    """Python keeps a file name's stray bytes as lone surrogates, which JSON, SQLite and the runtimes all refuse."""
    problem = entry.problem
    if stray := [name for name in (entry.name, *entry.chosen) if whole_text(name) != name]:
        problem = f"The name {stray[0]} has letters that are not UTF-8. Rename it."
    architecture = entry.architecture and whole_text(entry.architecture)
    return replace(
        entry, name=whole_text(entry.name), architecture=architecture, problem=problem and whole_text(problem)
    )


def _describe_weights(folder: Listing, folder_name: str, names: set[str], has_ggufs: bool) -> list[ModelEntry]:
    def describe(name: str, chosen: list[str]) -> ModelEntry:
        blank = ModelEntry(name, folder.path, "safetensors")
        return _readable(partial(describe_weights, name, folder.path, chosen), blank)

    main, lone, has_config = choose_weights(names), lone_files(names), "config.json" in names
    if not has_config and len(main) == 1 and main[0] in lone:  # a file on its own goes by its own name
        main = []
    entries = [describe(f"{folder_name}/{file}".lstrip("/"), [file]) for file in lone if file not in main]
    if main:  # beside it lie all sorts of files, and only quantized copies are models of their own
        entries = [entry for entry in entries if entry.kind != "float"]
    if main or (has_config and not entries and not has_ggufs):
        entries.append(describe(folder_name or folder.path.name, main))
    return entries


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
