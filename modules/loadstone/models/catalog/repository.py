"""What a Hugging Face repository offers, and which of its files a model needs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import PurePosixPath

from huggingface_hub import ModelInfo

from loadstone.errors import LoadstoneError
from loadstone.formats.sentence_transformers import step_files
from loadstone.formats.weight_files import choose_weights, lone_files
from loadstone.models.catalog.abilities import Ability, template_abilities
from loadstone.models.catalog.gguf_files import part_names
from loadstone.models.catalog.quantizations import bits_of, family_of, plain_tag, quantization_of
from loadstone.units import format_names

TEMPLATE_FOLDER = "additional_chat_templates"
_SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")
# A model's projector, its draft head, and the statistics that it was quantized with.
_NO_MODEL = re.compile(r"mmproj|(^|/)(mtp|dflash|eagle3?)-|imatrix(_\w+)?\.gguf$", re.IGNORECASE)
_PROJECTOR_TYPES = ("F16", "BF16", "Q8_0", "F32")  # the best first
_USUAL = ("Q4_K_M", "MXFP4", "Q4_K_XL", "Q4_K_S", "IQ4_XS", "IQ4_NL", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0")
_BY_PIPELINE: dict[str, tuple[Ability, ...]] = {
    **dict.fromkeys(("", "text-generation", "translation", "summarization", "question-answering"), ()),
    **dict.fromkeys(("image-text-to-text", "image-to-text", "any-to-any"), ("vision",)),
    **dict.fromkeys(("feature-extraction", "sentence-similarity"), ("embed",)),
    **dict.fromkeys(("text-ranking", "text-classification"), ("rerank",)),
}


class DownloadError(LoadstoneError):
    code = "download_failed"


@dataclass(frozen=True)
class HubModel:
    """What the hub says of a repository. Its owner can state anything, or nothing."""

    name: str
    downloads: int = 0
    likes: int = 0
    updated: datetime | None = None
    is_gated: bool = False
    parameters: int = 0
    context_length: int = 0
    abilities: tuple[Ability, ...] = ()
    is_language_model: bool = True

    @classmethod
    def of(cls, info: ModelInfo) -> "HubModel":
        gguf, pipeline = info.gguf or {}, info.pipeline_tag or ""
        tokenizer = (info.config or {}).get("tokenizer_config") or {}
        abilities = _BY_PIPELINE.get(pipeline, ())
        if {*abilities} <= {"vision"}:
            abilities += template_abilities(gguf.get("chat_template") or tokenizer.get("chat_template"))
        return cls(
            str(info.id),
            _count(info.downloads),
            _count(info.likes),
            info.last_modified,
            bool(info.gated),
            _count(gguf.get("total") or (info.safetensors and info.safetensors.total)),
            _count(gguf.get("context_length")),
            abilities,
            pipeline in _BY_PIPELINE,
        )


@dataclass(frozen=True)
class RemoteFile:
    name: str
    size: int
    checksum: str  # SHA-256 for large files; the Git blob id for small ones


@dataclass(frozen=True)
class Variant:
    """One model among a repository's files."""

    gguf: str | None  # a file that is a model by itself, most often a GGUF; None for the transformers folder
    files: tuple[RemoteFile, ...]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def quantization(self) -> str:
        return quantization_of(self.gguf or "")

    @property
    def projector(self) -> RemoteFile | None:
        return next((file for file in self.files if _is_projector(file.name)), None)


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str
    files: dict[str, RemoteFile]
    about: HubModel

    def small_files(self) -> tuple[RemoteFile, ...]:
        """Its configs, its tokenizer and, if it sees, its processor."""
        return tuple(
            file
            for name, file in self.files.items()
            if name.rpartition("/")[0] in ("", TEMPLATE_FOLDER)
            and name.endswith(_SMALL_FILES)
            and not name.endswith(".index.json")
        )

    def variants(self) -> list[Variant]:
        found = []
        top = [name for name in self.files if "/" not in name]
        if "config.json" in top and (weights := choose_weights(top)):
            if weights[0].endswith(".index.json"):
                stem, suffix = weights[0].removesuffix(".index.json").rsplit(".", 1)
                weights += [name for name in top if name.startswith(stem) and name.endswith(f".{suffix}")]
            weights += step_files(self.files)
            found.append(Variant(None, self.small_files() + tuple(self.files[name] for name in weights)))
        else:  # RWKV's files, bare weights, or several quantized copies
            found += [Variant(name, (*self.small_files(), self.files[name])) for name in lone_files(top)]
        projectors = [*filter(_is_projector, self.files)]
        for name in sorted(self.files):
            parts = part_names(name)
            if name.lower().endswith(".gguf") and not _NO_MODEL.search(name) and name == parts[0]:
                parts += _projector_for(name, projectors)
                found.append(Variant(name, tuple(self.files[part] for part in parts if part in self.files)))
        if not found:
            raise DownloadError(f"{self.name} has no weights that Loadstone reads.")
        return found

    def variant(self, gguf: str | None) -> Variant:
        """By its file, by its quantization, or "latest" for the usual choice."""
        variants = self.variants()
        for variant in variants:
            if variant.gguf == gguf or (gguf is None and len(variants) == 1):
                return variant
        if gguf == "latest":
            return by_preference(variants)[0]
        tag = (gguf or "").upper()
        for tagged in (
            [one for one in variants if one.quantization.upper() == tag],
            [one for one in variants if plain_tag(one.quantization) == tag],
        ):
            if tag and len(tagged) == 1:
                return tagged[0]
        names = [variant.gguf for variant in variants if variant.gguf]
        raise DownloadError(f"Choose one of the files in {self.name}: {format_names(names, 40) or 'it has no GGUF'}.")


def by_preference(variants: Sequence[Variant]) -> list[Variant]:
    """Four bits lose little and are quick. Then come more bits, the fewest first, and last fewer, the most first."""

    def rank(variant: Variant) -> tuple[bool, int, int, int]:
        tag, bits = plain_tag(variant.quantization).removesuffix("_MOE"), bits_of(variant.quantization) or 16
        usual = _USUAL.index(tag) if tag in _USUAL else len(_USUAL)
        return bits < 4, abs(bits - 4), usual, -variant.size if bits < 4 else variant.size

    return sorted(variants, key=rank)


def _is_projector(name: str) -> bool:
    return "mmproj" in name.lower() and name.lower().endswith(".gguf")


def _projector_for(model: str, projectors: Sequence[str]) -> list[str]:
    """At most one: from the nearest folder, of the model's own name where there are several models, and as F16."""
    family = family_of(model).lower()

    def rank(name: str) -> tuple[int, int, int]:
        own = re.sub(r"[-_.]?mmproj(-model)?", "", family_of(name).lower()).strip("-_.")
        tag = plain_tag(quantization_of(name))
        kind = _PROJECTOR_TYPES.index(tag) if tag in _PROJECTOR_TYPES else len(_PROJECTOR_TYPES)
        return -name.count("/"), -len(own) if own in family else 0, kind

    reachable = [name for name in projectors if PurePosixPath(name).parent in PurePosixPath(model).parents]
    return sorted(reachable or projectors, key=rank)[:1]


def _count(value: object) -> int:
    return value if isinstance(value, int) and value > 0 else 0
