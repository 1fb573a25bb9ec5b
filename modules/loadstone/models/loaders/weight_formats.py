"""The formats in which PyTorch can hold a model's weights, and the size of each."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from loadstone.formats.blocks import find_blocks
from loadstone.formats.checkpoint import Checkpoint
from loadstone.formats.signatures import first_bytes
from loadstone.formats.tensors import TYPE_BYTES
from loadstone.models.loaders.base import LoadContext
from loadstone.models.memory.footprint import Footprint, Weights, has_experts, shapes_of, torch_footprint, weights_of

DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}


@dataclass(frozen=True)
class WeightFormat:
    """The float types to compute in. Weights that stay quantized also have a label, and a size of their own."""

    gpu_dtype: str
    cpu_dtype: str
    label: str = ""
    bits: float = 0  # for each weight of a block's matrices, scales included
    unpacks: int = 0  # the bytes for each weight that a matrix takes while it computes
    converts: int = 0  # and while it loads


def float_weights(checkpoint: Checkpoint, dtype: str) -> Weights:
    return sized_weights(checkpoint, dtype, lambda _, __: None)


def sized_weights(checkpoint: Checkpoint, dtype: str, size: Callable[[str, tuple[int, ...]], int | None]) -> Weights:
    """`size` gives the bytes of a block's tensor, or None if it stays a float."""
    shapes = shapes_of(checkpoint)
    sizes = {name: math.prod(shape) * TYPE_BYTES[dtype] for name, shape in shapes.items()}
    in_blocks = [name for names in find_blocks(sizes).values() for name in names]
    return weights_of(sizes | {name: own for name in in_blocks if (own := size(name, shapes[name]))})


def footprint_of(context: LoadContext, weight_format: WeightFormat, dtype: str) -> Footprint:
    checkpoint, width = context.checkpoint, TYPE_BYTES[dtype]

    def size(name: str, shape: tuple[int, ...]) -> int | None:
        if checkpoint.bitsandbytes:
            return None if checkpoint.tensors[name].dtype.endswith("16") else checkpoint.tensors[name].size
        # transformers joins float experts into tensors that bitsandbytes does not take.
        quantized = name in checkpoint.packed if checkpoint.packed else len(shape) == 2 and ".experts." not in name
        return int(math.prod(shape) * weight_format.bits / 8) if quantized else None

    weights, matrix = (
        sized_weights(checkpoint, dtype, size),
        context.entry.shape.inner * context.entry.shape.hidden_size,
    )
    return torch_footprint(
        context.entry,
        weights,
        width,
        matrix * weight_format.unpacks,
        matrix * weight_format.converts + loading_bytes(context, dtype),
    )


def loading_bytes(context: LoadContext, dtype: str) -> int:
    """Beside the weights that are in place already."""
    if _is_read_whole(context):
        return context.entry.size
    blocks = float_weights(context.checkpoint, dtype).blocks
    return max(blocks, default=0) if has_experts(context.checkpoint) else 0


def converted_bytes(context: LoadContext, dtype: str) -> int:
    """What has to be written anew before blocks can be streamed in this type."""
    checkpoint = context.checkpoint
    as_stored = context.entry.precision == dtype and not has_experts(checkpoint) and not _is_read_whole(context)
    return 0 if as_stored else sum(float_weights(checkpoint, dtype).blocks)


def _is_read_whole(context: LoadContext) -> bool:
    """torch's format of before 1.6."""
    return context.entry.format == "pytorch" and any(first_bytes(path, 2) != b"PK" for path in context.entry.files[:1])
