"""Which files are one model's alone, and which it shares with the models beside it."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from loadstone.formats.sentence_transformers import MODULES_FILE, is_step_folder
from loadstone.models.catalog.entry import ModelEntry
from loadstone.models.catalog.manifest import read_manifests
from loadstone.models.catalog.repository import TEMPLATE_FOLDER

# What comes with a transformers folder's weights. A file of any other name may be the user's own work.
_COMPANION = re.compile(
    r"(\w+_)?config(_\w+)?\.json|.+\.index\.json|(tokenizer|vocab|merges|spiece|sentencepiece|chat_template)[\w.]*"
    r"|(special_tokens_map|added_tokens|modules|trainer_state|(all|eval|train)_results)\.json|.+\.tiktoken"
    r"|(modeling|configuration|tokenization|(image_)?processing)_\w+\.py"
    r"|(readme|license|notice|use_policy)(\.md|\.txt)?|\.gitattributes|\.loadstone-\w+\.json",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Belongings:
    folder: Path
    weights: tuple[Path, ...]  # with the pieces of an unfinished download
    companions: tuple[Path, ...]  # its config, tokenizer and projector, where no other model needs them
    shared: tuple[Path, ...]  # those that another does need
    is_alone: bool  # no other model lies in its folder or below, and that is not a model folder itself

    @property
    def own(self) -> tuple[Path, ...]:
        return self.weights + self.companions


def folder_of(entry: ModelEntry) -> Path:
    return entry.path.parent if entry.kind == "gguf" or not entry.path.is_dir() else entry.path


def belongings(entry: ModelEntry, entries: Sequence[ModelEntry], roots: Sequence[Path]) -> Belongings:
    folder = folder_of(entry)
    others = [other for other in entries if other.name != entry.name and other.kind != "remote"]
    near = [other for other in others if other.path.is_relative_to(folder)]
    weights = [*entry.files, *(entry.path / name for name in entry.chosen), *_unfinished(entry)]
    if entry.kind == "gguf":
        weights.append(entry.path)
    is_shared = folder in roots or any(folder_of(other) == folder for other in near)
    # A config.json with no weights is no proof of a model: all sorts of programs have one.
    is_model = entry.checkpoint or entry.parameters or entry.architecture not in (None, "unknown") or weights
    described = _companions(folder) if is_model and (folder / "config.json").is_file() else []
    own, shared = ([], described if entry.kind != "gguf" else []) if is_shared else (described, [])
    if entry.projector:
        (shared if any(other.projector == entry.projector for other in others) else own).append(entry.projector)
    weights = _existing(weights)
    own = [path for path in _existing(own) if path not in weights]
    shared = [path for path in _existing(shared) if path not in weights]
    return Belongings(folder, tuple(weights), tuple(own), tuple(shared), not near and folder not in roots)


def download_folder(entry: ModelEntry) -> Path:
    """Where its repository's files go. A GGUF may lie in a subfolder of that."""
    depth = entry.name.count("/") - (entry.repository or entry.name).count("/")
    return entry.path if entry.path.is_dir() or depth < 1 else entry.path.parents[depth - 1]


def _unfinished(entry: ModelEntry) -> Iterator[Path]:
    folder = download_folder(entry)
    for manifest in read_manifests(folder) if entry.incomplete else ():
        for name in manifest.files if folder / (manifest.gguf or "") == entry.path else ():
            if ".." not in Path(name).parts and not Path(name).is_absolute():
                yield from folder.glob(f"{glob.escape(name)}.*.part")
                if "mmproj" not in name.lower() and not _COMPANION.fullmatch(name):
                    yield folder / name


def _companions(folder: Path) -> list[Path]:
    found = []
    for child in sorted(folder.iterdir()):
        if not child.is_dir():
            found += [child] if _COMPANION.fullmatch(child.name) else []
        elif child.name == TEMPLATE_FOLDER or (is_step_folder(child.name) and (folder / MODULES_FILE).is_file()):
            found += [child] if child.is_symlink() else sorted(path for path in child.iterdir() if path.is_file())
    return found


def _existing(paths: Iterable[Path]) -> list[Path]:
    return [path for path in dict.fromkeys(paths) if os.path.lexists(path)]
