"""Pairs a GGUF with the mmproj file beside it, which holds its picture encoder."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from loadstone.errors import BadFileError
from loadstone.formats.gguf_header import read_gguf_header
from loadstone.models.catalog.entry import ModelEntry, first_count

_PRECISION = r"(?:ud[-_.])?(?:i?q\d\w*|b?f16|f32|mxfp4\w*)"
_NO_PART_OF_A_NAME = re.compile(rf"mmproj|model|\.gguf|-\d{{5}}-of-\d{{5}}|(?<![a-z\d]){_PRECISION}(?![a-z\d])|[\W_]")
_ANY_WIDTH = 0
_PREFERRED = ("f16", "bf16", "q8_0", "f32")


def with_projectors(entries: Sequence[ModelEntry]) -> list[ModelEntry]:
    """Of one folder. An mmproj file that some model uses is no longer listed by itself."""
    widths = {entry.path: _output_width(entry.path) for entry in entries if entry.architecture == "clip"}
    folder = entries[0].path.parent if entries else Path()
    if not widths and re.fullmatch(_PRECISION, folder.name.lower()):  # a repository's large files lie a level down
        widths = {path: _output_width(path) for path in folder.parent.glob("*mmproj*.gguf")}
    if not widths:
        return [*entries]
    models = [one for one in entries if one.format == "gguf" and one.task == "generate" and not one.problem]
    is_one_model = len({_model_name(one.path) for one in models}) == 1
    paired, used = {}, set[Path]()
    for model in models:
        fitting = [path for path, width in widths.items() if width in (model.shape.hidden_size, _ANY_WIDTH)]
        # Equal widths do not show that two files belong together. Among several models, the names must agree too.
        name = _model_name(model.path)
        named = [path for path in fitting if (own := _model_name(path)) and name.startswith(own)]
        if found := named or (fitting if is_one_model else []):
            paired[model.name] = replace(model, sees=True, projector=min(found, key=_rank))
            used |= {*found}
    return [paired.get(entry.name, entry) for entry in entries if entry.path not in used]


def _model_name(path: Path) -> str:
    return _NO_PART_OF_A_NAME.sub("", path.name.lower())


def _rank(path: Path) -> tuple[int, int, str]:
    """The closest name first, then the usual precision."""
    precisions = re.findall(rf"(?<![a-z\d]){_PRECISION}", path.name.lower())
    order = next((at for at, one in enumerate(_PREFERRED) if one in precisions), len(_PREFERRED))
    return -len(_model_name(path)), order, path.name


def _output_width(path: Path) -> int | None:
    """None if it is for sound alone."""
    try:
        metadata = read_gguf_header(path).metadata
    except (BadFileError, OSError):
        return None
    if not metadata.get("clip.has_vision_encoder"):
        return None
    # LLaVA's files, and others as old, state CLIP's own width. mtmd checks the real one when the model loads.
    is_old = metadata.get("clip.has_llava_projector") or metadata.get("clip.has_minicpmv_projector")
    return _ANY_WIDTH if is_old else first_count(metadata, "clip.vision.projection_dim")
