"""Reads and writes the keys and values in a sequence's saved state.

That state is no public format. This follows `llama_kv_cache::state_write`, and whatever differs from it is an error.
"""

import io
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from loadstone.errors import LoadstoneError

Rows = NDArray[np.float32]  # [cells, heads * head_dim]


class UnknownStateError(LoadstoneError):
    def __init__(self) -> None:
        super().__init__("This llama.cpp keeps its cache in a form that Loadstone does not know. Use a PyTorch loader.")


@dataclass(frozen=True)
class CacheForm:
    """Of one cache. A model with sliding windows has a second one for those layers."""

    layers: int
    transposed: bool  # the values are, without flash attention
    rotations: tuple[int, int]  # the size of the Hadamard blocks that spread a quantized key's and value's outliers
    kinds: tuple[Kind, Kind]


@dataclass(frozen=True)
class Cache:
    form: CacheForm
    positions: Sequence[int]
    keys: Sequence[Rows]
    values: Sequence[Rows]


def read_state(state: bytes, width: int, *, mrope: bool) -> tuple[bytes, list[Cache]]:
    """Its first bytes, which are to be written back as they are, and its caches."""
    stream, caches = io.BytesIO(state), []

    def take(layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", stream.read(struct.calcsize(f"<{layout}")))

    def rows(count: int, rotation: int, *, transposed: bool = False) -> tuple[Kind, Rows]:
        kind, *sizes = take("iII" if transposed else "iQ")
        data = np.frombuffer(stream.read(count * int(np.prod(sizes))), np.uint8)
        found = gguf.dequantize(data.reshape(width if transposed else count, -1), Kind(kind))
        return Kind(kind), _rotated((found.T if transposed else found).reshape(count, width), rotation)

    try:
        opening = stream.read(8)
        while stream.tell() < len(state):
            streams, count = take("II")
            if streams != 1 or not 0 < count < len(state):
                raise UnknownStateError
            positions = [take("iIiiii" if mrope else "iIi")[0] for _ in range(count)]
            transposed, layers, key_rotation, value_rotation = take("IIII")
            keys = [rows(count, key_rotation) for _ in range(layers)]
            values = [rows(count, value_rotation, transposed=bool(transposed)) for _ in range(layers)]
            kinds = (keys[0][0], values[0][0]) if layers else (Kind.F16, Kind.F16)
            form = CacheForm(layers, bool(transposed), (key_rotation, value_rotation), kinds)
            caches.append(Cache(form, positions, [one for _, one in keys], [one for _, one in values]))
    except (struct.error, ValueError, NotImplementedError):
        raise UnknownStateError from None
    return opening, caches


def write_state(opening: bytes, caches: Sequence[Cache], *, mrope: bool) -> bytes:
    parts = [opening]
    for one in caches:
        form = one.form
        parts.append(struct.pack("<II", 1, len(one.positions)))
        for at in one.positions:  # under M-RoPE, a cell also has a column, a row and a token
            parts.append(struct.pack("<iIiiii", at, 1, at, at, -1, 0) if mrope else struct.pack("<iIi", at, 1, 0))
        parts.append(struct.pack("<IIII", form.transposed, form.layers, *form.rotations))
        for side, layers in enumerate((one.keys, one.values)):
            for rows in layers:
                data = gguf.quantize(np.ascontiguousarray(_rotated(rows, form.rotations[side])), form.kinds[side])
                if side and form.transposed:
                    parts += [struct.pack("<iII", form.kinds[side], data.itemsize, rows.shape[1]), data.T.tobytes()]
                else:
                    parts += [struct.pack("<iQ", form.kinds[side], data[0].nbytes), data.tobytes()]
    return b"".join(parts)


def _rotated(rows: Rows, size: int) -> Rows:
    """The rotation is its own inverse."""
    return (rows.reshape(-1, size) @ _hadamard(size)).reshape(rows.shape) if size else rows


@cache
def _hadamard(size: int) -> NDArray[np.float32]:
    if size == 1:
        return np.ones((1, 1), np.float32)
    return np.kron(np.array([[1, 1], [1, -1]], np.float32) * np.float32(0.5**0.5), _hadamard(size // 2))
