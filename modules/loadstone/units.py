"""Numbers as people read them."""

import math
from collections.abc import Iterable, Sequence
from datetime import datetime

MIB = 1024**2
GIB = 1024**3


def format_bytes(size: float) -> str:
    for unit, scale in (("GiB", GIB), ("MiB", MIB), ("KiB", 1024)):
        if size >= scale:
            return f"{_short(size / scale)} {unit}"
    return f"{size:.0f} bytes"


def format_count(count: int) -> str:
    for unit, scale in (("B", 10**9), ("M", 10**6), ("K", 10**3)):
        if count >= scale:
            return _short(count / scale) + unit
    return str(count)


def format_number(count: int, unit: str) -> str:
    return f"{count:,} {unit}{'' if count == 1 else 's'}"


def format_seconds(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{_short(seconds / 3600)} h"


def format_names(names: Sequence[str], most: int = 6) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def format_table(rows: Iterable[Sequence[str]], texts: int) -> str:
    """For a terminal. The first `texts` columns are set to the left, and the rest, of numbers, to the right."""
    padded = [
        [(cell.ljust if at < texts else cell.rjust)(max(map(len, column))) for cell in column]
        for at, column in enumerate(zip(*rows, strict=True))
    ]
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def round_step(least: float) -> float:
    """For the ticks of an axis: 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)


def _short(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}".removesuffix(".0")


def local_time() -> str:
    """Now, in ISO 8601."""
    return datetime.now().astimezone().isoformat(timespec="seconds")
