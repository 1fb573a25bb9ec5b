"""FlexGen's 4-bit weights: groups of 64 down each column, each with its least value and its step."""

import torch

from loadstone.runtimes.placement import COMPRESSION_GROUP

_HALF = COMPRESSION_GROUP // 2
_VALUES_AT_ONCE = 2**19  # so that what a conversion needs beside its result stays in the processor's cache


def compress(weight: torch.Tensor) -> torch.Tensor:
    """Bytes, a row for each row of groups: its least values, its steps, and its codes, two to a byte."""
    rows, columns = weight.shape[-2:]
    parts = []
    for matrix in weight.reshape(-1, rows, columns):
        for chunk in matrix.split(_groups_at_once(columns) * COMPRESSION_GROUP):
            # The last row stands in for the padding, so that it does not widen the range.
            padded = torch.cat([chunk, chunk[-1:].expand(-len(chunk) % COMPRESSION_GROUP, -1)])
            groups = padded.float().view(-1, COMPRESSION_GROUP, columns)
            least = groups.amin(1, keepdim=True)
            step = ((groups.amax(1, keepdim=True) - least) / 15).to(weight.dtype)
            codes = ((groups - least) / step.float()).nan_to_num_(0).round_().clamp_(0, 15).to(torch.uint8)
            fields = least.to(weight.dtype), step, codes[:, :_HALF] << 4 | codes[:, _HALF:]
            parts.append(torch.cat([field.flatten(1).view(torch.uint8) for field in fields], 1))
    return torch.cat(parts)


def expand(packed: torch.Tensor, into: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """`into` is a flat buffer of the weight's type, with room for `padded_count` values."""
    rows, columns = shape[-2:]
    row_bytes = columns * into.element_size()
    result = into[: padded_count(shape)].view(-1, 2, _HALF, columns)
    count = _groups_at_once(columns) if packed.is_cpu else len(packed)
    for groups, values in zip(packed.split(count), result.split(count), strict=True):
        least, step = (groups[:, at : at + row_bytes].view(into.dtype)[:, None, None] for at in (0, row_bytes))
        codes = groups[:, 2 * row_bytes :].unflatten(1, (_HALF, columns))
        values[:, 0], values[:, 1] = codes >> 4, codes & 15
        torch.addcmul(least, values, step, out=values)
    return result.view(*shape[:-2], -1, columns)[..., :rows, :].contiguous()


def padded_count(shape: torch.Size) -> int:
    return int(shape.numel() // shape[-2] * (shape[-2] + -shape[-2] % COMPRESSION_GROUP))


def _groups_at_once(columns: int) -> int:
    return max(1, _VALUES_AT_ONCE // (columns * COMPRESSION_GROUP))
