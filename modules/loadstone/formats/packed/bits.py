"""Codes of 2, 3, 4 or 8 bits, as a little-endian bit string along each row of 32-bit words."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Codes = NDArray[np.uint8]
WIDTHS = (2, 3, 4, 8)


def unpack(words: NDArray[Any], bits: int) -> Codes:
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data
    run_bytes, run_codes = _run(bits)
    runs = data.reshape(len(data), -1, run_bytes)
    codes = np.empty((*runs.shape[:2], run_codes), np.uint8)
    for index in range(run_codes):
        byte, shift = divmod(index * bits, 8)
        code = runs[..., byte] >> shift
        if shift + bits > 8:
            code |= runs[..., byte + 1] << (8 - shift)
        codes[..., index] = code & ((1 << bits) - 1)
    return codes.reshape(len(data), -1)


def pack(codes: Codes, bits: int) -> NDArray[np.int32]:
    """A row's codes must fill whole words."""
    run_bytes, run_codes = _run(bits)
    runs = codes.reshape(len(codes), -1, run_codes)
    data = np.zeros((*runs.shape[:2], run_bytes), np.uint8)
    for index in range(run_codes):
        byte, shift = divmod(index * bits, 8)
        data[..., byte] |= runs[..., index] << shift
        if shift + bits > 8:
            data[..., byte + 1] |= runs[..., index] >> (8 - shift)
    return data.reshape(len(codes), -1).view(np.int32)


def _run(bits: int) -> tuple[int, int]:
    """The fewest bytes that hold a whole number of codes, and that number."""
    return (3, 8) if bits == 3 else (1, 8 // bits)
