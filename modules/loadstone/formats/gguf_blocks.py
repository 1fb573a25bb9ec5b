"""Packed layers as GGUF's blocks of 32 weights. Where it can be done, the codes are moved and not rounded again."""

from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from loadstone.formats.packed.bits import Codes
from loadstone.formats.packed.layer import Grid

BLOCK = 32


def block_kind(grid: Grid) -> tuple[Kind, bool]:
    """The type for this layer, and whether it keeps the codes."""
    if len(grid.groups) % BLOCK:
        return Kind.F16, False
    blocks = grid.groups.reshape(-1, BLOCK)
    if (blocks != blocks[:, :1]).any():  # act-order, or small groups: a block has one scale
        return Kind.Q8_0, False
    if grid.bits == 8:
        return Kind.Q8_0, grid.symmetric
    # Q4_0 holds code - zero from -8 to 7, which narrower codes stay within whatever their zero points.
    return Kind.Q4_0 if grid.symmetric or (grid.bits < 4 and grid.zeros_are_codes) else Kind.Q4_1, True


def to_blocks(codes: Codes, grid: Grid, kind: Kind, keeps_codes: bool) -> NDArray[Any]:
    if not keeps_codes:
        return gguf.quantize(grid.weights(codes), kind)
    scales, zeros = (values.take(grid.groups[::BLOCK], axis=1)[..., None] for values in (grid.scales, grid.zeros))
    blocks, heads = codes.reshape(len(codes), -1, BLOCK), [scales]
    if kind == Kind.Q8_0:
        body = blocks ^ np.uint8(128)  # as a signed byte, code - 128
    else:
        if kind == Kind.Q4_1:
            heads.append(-scales * zeros)
        else:
            blocks = blocks + (8 - zeros).astype(np.uint8)
        body = blocks[..., : BLOCK // 2] | (blocks[..., BLOCK // 2 :] << np.uint8(4))
    return np.concatenate([*(head.astype(np.float16).view(np.uint8) for head in heads), body], axis=2)
