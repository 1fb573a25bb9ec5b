"""Stretches a model's rotary position embeddings, for a longer context than it was made for."""

from dataclasses import replace

from loadstone.errors import LoadError
from loadstone.models.catalog.entry import ModelEntry
from loadstone.runtimes.configs import RopeScaling
from loadstone.settings import Options

_NAMES = {"yarn": "YaRN", "linear": "linear scaling"}
_WHY_NOT = {
    None: "states no rotary position embeddings to scale",
    "scaled": "scales its rotary position embeddings already, in a way of its own",
    "unscalable": "cannot be scaled reliably, because of its sliding windows or its latent attention",
}


def with_rope_scaling(entry: ModelEntry, options: Options) -> ModelEntry:
    """The entry as the options stretch it, with its longer context."""
    kind = str(options.get("rope_scaling", "off"))
    if entry.kind == "remote":
        return entry
    if kind == "off":
        if idle := sorted(options.keys() & {"rope_scale", "yarn_orig_ctx"}):
            raise LoadError(f"{idle[0]} is set, and rope_scaling is off. Set that to yarn or linear.")
        return entry
    if entry.rope in _WHY_NOT or not entry.context_length:
        why = _WHY_NOT.get(entry.rope, "does not state the context that it was made for")
        raise LoadError(f"{entry.name} {why}. Set rope_scaling to off.")
    original = int(options.get("yarn_orig_ctx", entry.context_length))
    factor = float(options.get("rope_scale", int(options.get("context_length", 0)) / original))
    if factor <= 1:
        return entry
    scaling = RopeScaling(kind, factor, original)
    return replace(entry, context_length=scaling.context_length, rope_scaling=scaling)


def rope_notes(entry: ModelEntry, options: Options) -> list[str]:
    if scaling := entry.rope_scaling:
        return [
            f"Its positions are stretched {scaling.factor:.3g} times by {_NAMES[scaling.kind]}, from "
            f"{scaling.original:,} tokens to {scaling.context_length:,}. Short chats may be a little worse for it."
        ]
    if options.get("rope_scaling", "off") != "off":
        return ["rope_scaling has no effect without a rope_scale, or a context_length beyond the model's own."]
    return []
