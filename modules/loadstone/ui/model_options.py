"""The form for a loader's options. It has only those that apply to the model and the machine."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from loadstone.hardware import Hardware
from loadstone.models.catalog.entry import ModelEntry
from loadstone.models.loaders.base import PACKED, Loader
from loadstone.models.loaders.encoders import ENCODER_OPTIONS
from loadstone.models.loaders.ggml_speed import has_head
from loadstone.models.loaders.options import EXPERTS, HINTS, PLACEMENT, ROPE, VISION
from loadstone.options import Option
from loadstone.ui.controls import option_value

_FOR_GPUS = ("device", "gpu_layers", "gpu_memory", "cpu_moe", "n_cpu_moe", "auto_devices", "pin_weight")
_GROUPS = {
    "Speed": ("threads", "speculation", "draft_model", "flash_attention"),
    "Adapter and files": ("lora", "lora_scale", "chat_template", "tokenizer", "base_model"),
    "Pictures": tuple(option.name for option in VISION),
    "A longer context": tuple(option.name for option in ROPE),
}
_OTHERS = "Memory and placement"
_SMALLER_BY = 6


@dataclass(frozen=True)
class Field:
    option: Option
    text: str
    names: Sequence[str] | None  # to choose from, for an option that names an adapter or another model
    is_of_use: bool
    is_in_view: bool  # and not folded away

    @property
    def is_set(self) -> bool:
        return option_value(self.option, self.text) is not None

    @property
    def is_shown(self) -> bool:
        """A value is never hidden while it is in force."""
        return self.is_of_use or self.is_set

    @property
    def group(self) -> str:
        return next((title for title, names in _GROUPS.items() if self.option.name in names), _OTHERS)


def options_from(texts: Mapping[str, str], loader: Loader, entry: ModelEntry) -> dict[str, object]:
    """What the form holds, for a load. An option that cannot apply is unset, whatever is left in its box."""
    possible = _possible(loader, entry)
    return {
        option.name: option_value(option, texts.get(option.name)) if option in possible else None
        for option in loader.options
        if option not in HINTS
    }


def fields_of(
    texts: Mapping[str, str], loader: Loader, entry: ModelEntry, hardware: Hardware, adapters: Sequence[str],
    entries: Sequence[ModelEntry],
) -> list[Field]:  # fmt: skip
    names = {"lora": adapters, "draft_model": _draft_models(entry, entries)}
    only_if = {
        **dict.fromkeys(_FOR_GPUS, bool(hardware.gpus)),
        **dict.fromkeys(("rope_scale", "yarn_orig_ctx"), texts.get("rope_scaling", "off") != "off"),
        "base_model": entry.needs_base or entry.format == "ggml",
        "embeddings": entry.kind in PACKED,
        "rwkv_strategy": entry.kind == "rwkv",
        "lora": bool(adapters) and entry.kind != "rwkv",
        "lora_scale": bool(texts.get("lora")),
        "draft_model": bool(names["draft_model"]) and texts.get("speculation") != "off",
    }
    in_view = ("context_length", "base_model") if entry.needs_base else ("context_length",)
    return [
        Field(one, texts.get(one.name, ""), names.get(one.name), only_if.get(one.name, True), one.name in in_view)
        for one in _possible(loader, entry)
    ]


def draft_to_offer(entry: ModelEntry, entries: Sequence[ModelEntry], fields: Sequence[Field]) -> ModelEntry | None:
    """The largest close relative that is small enough to pay, while none is chosen."""
    field = next((one for one in fields if one.option.name == "draft_model"), None)
    if (
        not (field and field.is_of_use and entry.shape.vocab_size)
        or field.is_set
        or has_head(entry.architecture, entry.gguf_sizes, entry.cache)
    ):
        return None
    relatives = (
        other
        for other in entries
        if other.name in (field.names or ())
        and other.shape.vocab_size
        and other.architecture == entry.architecture
        and 0 < (other.parameters or 0) * _SMALLER_BY <= (entry.parameters or 0)
    )
    return max(relatives, key=lambda other: other.parameters or 0, default=None)


def _draft_models(entry: ModelEntry, entries: Sequence[ModelEntry]) -> list[str]:
    """The smaller ones that may have its vocabulary. Relatives pad theirs differently."""

    def may_draft(other: ModelEntry) -> bool:
        sizes = entry.shape.vocab_size, other.shape.vocab_size
        is_alike = not all(sizes) or math.isclose(*sizes, rel_tol=0.01)
        is_recurrent = any(layer.state for layer in other.cache)
        return is_alike and not is_recurrent and (other.parameters or 0) < (entry.parameters or 0)

    return [other.name for other in entries if may_draft(other) and other.is_local_and_usable and other.kind != "rwkv"]


def _possible(loader: Loader, entry: ModelEntry) -> list[Option]:
    if entry.kind == "remote" or entry.task != "generate":
        names = ("context_length",) if entry.kind == "remote" else ENCODER_OPTIONS
        return [option for option in loader.options if option.name in names]
    impossible = {option.name for option in HINTS}
    if entry.kind == "rwkv":
        impossible |= {option.name for option in PLACEMENT}
        impossible |= {"speculation", "draft_model", "flash_attention", "cache_type"}
    if not entry.sees:
        impossible |= {option.name for option in VISION}
    if entry.experts_used == 1:
        impossible |= {option.name for option in EXPERTS}
    if entry.rope != "plain" and not entry.needs_base:
        impossible |= {option.name for option in ROPE}
    if entry.kind != "float":
        impossible |= {"precision", "disk"}
    if loader.name == "llama.cpp":
        impossible.add("disk")
    if loader.name in ("auto", "llama.cpp"):
        impossible.add("auto_devices")
    return [option for option in loader.options if option.name not in impossible]
