"""Writes CSV in which a name cannot become a spreadsheet's formula."""

import csv
import io
from collections.abc import Iterable

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    written = io.StringIO()
    csv.writer(written, lineterminator="\n").writerows(map(_inert, row) for row in rows)
    return written.getvalue()


def csv_file(text: str) -> bytes:
    """With the byte order mark, by which Excel knows that it is UTF-8."""
    return text.encode("utf-8-sig", errors="replace")


def _inert(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
