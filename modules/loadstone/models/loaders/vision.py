"""The picture encoder's part in a load plan: its file, its place and its memory."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from loadstone.converter.job import convert_projector
from loadstone.engine.pictures import ENCODED_BYTES
from loadstone.engine.runtime import BLIND
from loadstone.errors import BadFileError
from loadstone.formats.gguf_header import read_gguf_header
from loadstone.formats.repack import REPACK_VERSION
from loadstone.formats.tensors import TYPE_BYTES
from loadstone.formats.text_part import WRAPPER_TYPES, is_picture_encoder
from loadstone.formats.vision import GEMMA_4_TOKENS, PROCESSOR_FILES, encoder_shape, has_vision_tower, why_blind
from loadstone.install.packages import LLAMA_CPP
from loadstone.models.loaders.base import LoadContext, UnsuitableError
from loadstone.models.loaders.repack_cache import plan_conversion, source_identity
from loadstone.models.memory.budget import Budget, Reserved
from loadstone.models.plan import Conversion
from loadstone.runtimes.configs import Vision
from loadstone.runtimes.placement import Place

_USUAL_TOKENS = 2048  # a full HD screenshot stays as it is
_ENCODER = "picture encoder"


@dataclass(frozen=True)
class VisionPlan:
    budget: Budget  # with the encoder's memory set aside
    vision: Vision | None = None
    notes: tuple[str, ...] = ()
    conversions: tuple[Conversion, ...] = ()


def _wants_vision(context: LoadContext) -> bool:
    return context.entry.sees and context.options.get("vision") != "off"


def plan_mtmd(context: LoadContext, budget: Budget) -> VisionPlan:
    if not _wants_vision(context):
        return _blind(context, budget)
    place, conversions = _place(context, budget), tuple[Conversion, ...]()
    if path := context.entry.projector:
        try:
            metadata, size = read_gguf_header(path).metadata, path.stat().st_size
        except (BadFileError, OSError) as error:
            return VisionPlan(budget, notes=(f"{BLIND}{error}",))
        values = {key.removeprefix("clip.vision."): value for key, value in metadata.items()}
        kind = str(values.get("projector_type") or metadata.get("clip.projector_type"))
    else:
        try:
            conversions = (conversion := _conversion(context),)
        except UnsuitableError as why:
            if context.loader == "auto" and "torch" not in context.unavailable:
                raise UnsuitableError(f"{why} With vision off, llama.cpp can run it for text.") from None
            return VisionPlan(budget, notes=(f"{BLIND}{why}",))
        path, size, (values, kind) = conversion.path, conversion.size, _vision_config(context)
    working = encoder_shape(values, kind, _most_tokens(context)).working(4)
    if kind.startswith("gemma") and not budget.gpus:  # it reads a picture in one step, far longer than a CPU's usual
        shape = context.entry.shape
        working += 4 * GEMMA_4_TOKENS * (3 * shape.inner + 4 * shape.hidden_size)
    vision = Vision(place, _most_tokens(context), projector=path)
    return VisionPlan(_reserving(budget, place, size, working), vision, (), conversions)


def plan_tower(context: LoadContext, budget: Budget, dtype: str, *, streams: bool = False) -> VisionPlan:
    """For PyTorch. Where the model `streams`, the GPU has no room to spare for the encoder."""
    if not _wants_vision(context):
        return _blind(context, budget)
    checkpoint, place = context.checkpoint, "cpu" if streams else _place(context, budget)
    is_whole = checkpoint.config["model_type"] not in WRAPPER_TYPES or bool(checkpoint.bitsandbytes)
    is_in_model = is_whole and place == budget.main and not streams
    value_bytes = TYPE_BYTES["float32" if place != budget.main else dtype]
    size = 0 if is_in_model else _parameters(context) * value_bytes
    values, kind = _vision_config(context)
    tiles = 17 if kind in ("idefics3", "smolvlm") else 1  # transformers encodes them together
    working = tiles * encoder_shape(values, kind, _most_tokens(context)).working(value_bytes)
    vision = Vision(place, _most_tokens(context), is_in_model=is_in_model)
    return VisionPlan(_reserving(budget, place, size, working), vision)


def _blind(context: LoadContext, budget: Budget) -> VisionPlan:
    entry = context.entry
    if entry.sees:
        return VisionPlan(budget, notes=(f"{BLIND}Its option vision is off.",))
    if entry.checkpoint and has_vision_tower(entry.checkpoint):
        why = why_blind(entry.checkpoint, entry.base or entry.path)
        return VisionPlan(budget, notes=(f"{BLIND}{why}",) if why else ())
    return VisionPlan(budget)


def _place(context: LoadContext, budget: Budget) -> Place:
    return "cpu" if context.options.get("vision") == "cpu" else budget.main


def _most_tokens(context: LoadContext) -> int:
    return int(context.options.get("picture_tokens", _USUAL_TOKENS))


def _reserving(budget: Budget, place: Place, weights: int, working: int) -> Budget:
    reserved = Reserved(place, weights, working, _ENCODER), Reserved("cpu", 0, ENCODED_BYTES)
    return replace(budget, reserved=reserved)


def _vision_config(context: LoadContext) -> tuple[dict[str, Any], str]:
    config = context.checkpoint.config
    return values if isinstance(values := config["vision_config"], dict) else {}, config["model_type"]


def _parameters(context: LoadContext) -> int:
    return sum(math.prod(shape) for name, shape in context.checkpoint.shapes.items() if is_picture_encoder(name))


def _conversion(context: LoadContext) -> Conversion:
    entry, checkpoint = context.entry, context.checkpoint
    if checkpoint.config["model_type"] == "llava":
        raise UnsuitableError("llama.cpp's converter does not know LLaVA's picture encoder.")
    if why := context.unavailable.get("projector"):
        raise UnsuitableError(why)
    stored = {info.dtype for name, info in checkpoint.tensors.items() if is_picture_encoder(name)}
    file_type = "MOSTLY_BF16" if "bfloat16" in stored and context.hardware.fast_bf16 else "MOSTLY_F16"
    file_type = "ALL_F32" if stored == {"float32"} else file_type
    folder = entry.base or entry.path
    files = [*entry.files, *(path for name in PROCESSOR_FILES if (path := folder / name).is_file())]
    name = f"{source_identity(files, checkpoint.config, file_type, REPACK_VERSION, LLAMA_CPP.version)}-mmproj.gguf"
    size = _parameters(context) * (4 if file_type == "ALL_F32" else 2)
    conversion = plan_conversion(
        context, name, size, partial(convert_projector, checkpoint, folder, file_type), "projector"
    )
    if not conversion.path.is_file():
        context.require("converter", "torch")
    return conversion
