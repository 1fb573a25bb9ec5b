"""Describes a GGUF model, whole or split, or one in the formats that came before GGUF."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from gguf import LlamaFileType

from loadstone.errors import BadFileError
from loadstone.formats.gguf_header import GgufHeader, read_gguf_header
from loadstone.formats.old_ggml import read_old_ggml
from loadstone.formats.signatures import first_bytes, is_old_ggml
from loadstone.models.catalog.entry import ModelEntry, Rope, commonest, first_count, numbers_in, shape_of, share_used
from loadstone.models.catalog.gguf_cache import gguf_cache
from loadstone.models.catalog.gguf_encoders import gguf_task
from loadstone.models.catalog.layer_cache import LayerCache
from loadstone.units import format_names

_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_IMAGE_GENERATORS = {"flux", "sd1", "sd3", "sdxl", "aura", "hidream", "cosmos", "ltxv", "hyvid", "wan", "lumina2",
                     "qwen_image"}  # fmt: skip
_OWN_ROPE_FOR_WINDOWS = {"gemma3", "gemma3n", "olmo2"}
_SAMPLING_KEYS = {
    f"general.sampling.{key}": name
    for key, name in (
        ("temp", "temperature"),
        ("top_k", "top_k"),
        ("top_p", "top_p"),
        ("min_p", "min_p"),
        ("penalty_repeat", "repetition_penalty"),
    )
}


def part_names(name: str) -> list[str]:
    """The names of every part of the model that this file belongs to, in order."""
    match = _SPLIT.fullmatch(name)
    if match is None or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[3]}{match[4]}" for number in range(1, int(match[3]) + 1)]


def describe_gguf(name: str, first_part: Path) -> ModelEntry:
    parts = [first_part.with_name(part) for part in part_names(first_part.name)]
    present = tuple(part for part in parts if part.is_file())
    entry = ModelEntry(name, first_part, "gguf", present, sum(part.stat().st_size for part in present))
    if missing := [part.name for part in parts if part not in present]:
        problem = f"Missing: {format_names(missing)}. Download the rest into the same folder."
        return replace(entry, problem=problem, incomplete=True)
    try:
        if is_old_ggml(first_bytes(first_part)):
            return _with_old_header(replace(entry, format="ggml"))
        return _with_headers(entry, [read_gguf_header(part) for part in parts])
    except BadFileError as error:
        return replace(entry, problem=str(error))


def _with_old_header(entry: ModelEntry) -> ModelEntry:
    old = read_old_ggml(entry.path)
    sizes = [(tensor.kind.name, math.prod(tensor.shape)) for tensor in old.tensors.values()]
    return replace(
        entry,
        architecture="llama",
        parameters=sum(size for _, size in sizes),
        precision=commonest(sizes),
        layers=old.layers,
        shape=shape_of({name: t.shape for name, t in old.tensors.items()}, old.tensors["token_embd.weight"].shape[-1]),
        gguf_sizes={name: tensor.size for name, tensor in old.tensors.items()},
        cache=tuple(LayerCache(t.shape[0], t.shape[0]) for name, t in old.tensors.items() if ".attn_k." in name),
        rope="plain",
        has_tokenizer=True,
    )


def _with_headers(entry: ModelEntry, headers: list[GgufHeader]) -> ModelEntry:
    metadata = headers[0].metadata
    named = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    tensors = [*named.values()]
    architecture = str(metadata.get("general.architecture", "unknown"))
    own = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    layers, cache = first_count(own, "block_count"), gguf_cache(metadata)
    try:
        precision: str | None = LlamaFileType(metadata["general.file_type"]).name.split("_", 1)[-1]
    except (KeyError, ValueError):
        precision = commonest((tensor.kind, math.prod(tensor.shape)) for tensor in tensors)

    what, task = None, gguf_task(architecture, own, named)
    if first_count(metadata, "split.count") > len(headers):
        what = (
            f"is one of {metadata['split.count']} parts of a split model, renamed. Give the parts their names back "
            f"(NAME-00001-of-{first_count(metadata, 'split.count'):05}.gguf and so on)."
        )
    elif not tensors:
        what = "has no tensors: it holds only a vocabulary or metadata. Download the model itself."
    elif metadata.get("general.type") == "adapter":
        what = "is a LoRA adapter, not a whole model. Choose the model that it was made for."
    elif architecture == "clip":
        what = "is the image encoder (mmproj) of a vision model. Choose the language model that came with it."
    elif architecture in _IMAGE_GENERATORS:
        what = f"is an image model ({architecture}), which does not write text. Choose a language model."
    elif not task and (architecture.startswith("t5") or own.get("attention.causal") is False):
        what = f"is a kind of model ({architecture}) that Loadstone cannot run. Choose a decoder-only language model."
    elif not layers:
        what = f"is not a language model (architecture: {architecture}). It may be an image or speech model."

    return replace(
        entry,
        architecture=architecture,
        parameters=sum(math.prod(tensor.shape) for tensor in tensors) or None,
        context_length=first_count(own, "context_length") or None,
        precision=precision,
        task=task or "generate",
        layers=layers,
        shape=shape_of({name: tensor.shape for name, tensor in named.items()}, first_count(own, "embedding_length")),
        gguf_sizes={name: tensor.size for name, tensor in named.items()},
        cache=cache,
        experts_used=share_used(first_count(own, "expert_used_count"), first_count(own, "expert_count")),
        rope=_rope(architecture, own, named, cache),
        has_tokenizer=metadata.get("tokenizer.ggml.model", "none") not in ("none", "no_vocab"),
        sampling_defaults=numbers_in(metadata, _SAMPLING_KEYS),
        problem=what and f"{entry.path.name} {what}",
    )


def _rope(architecture: str, own: Mapping[str, Any], tensors: Iterable[str], layers: Iterable[LayerCache]) -> Rope:
    if architecture.startswith("granite") and own.get("rope.scaling.finetuned") is False:
        return None  # Granite uses that key to switch RoPE off
    has_factors = any(name.startswith(("rope_freqs", "rope_factors")) for name in tensors)
    if has_factors or own.get("rope.scaling.type", "none") != "none" or own.get("rope.scale_linear", 1) != 1:
        return "scaled"
    # transformers and llama.cpp scale these differently.
    if any(layer.is_latent or (layer.window and architecture not in _OWN_ROPE_FOR_WINDOWS) for layer in layers):
        return "unscalable"
    return "plain" if architecture == "llama" or own.keys() & {"rope.freq_base", "rope.dimension_count"} else None
