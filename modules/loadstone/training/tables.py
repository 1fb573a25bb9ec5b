"""Reads CSV and its kin as spreadsheets save them: with any separator, and perhaps a title above the header."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from loadstone.errors import BadFileError
from loadstone.training.records import PROMPTS, REPLIES, usual_name, usual_names
from loadstone.units import format_names

_SEPARATORS = ",;\t|"
_LINES_SEARCHED = 50  # that are not blank, for the header
_LONGEST_HEADER = 20_000


@dataclass(frozen=True)
class _Row:
    """A line near the top, split at one of the separators."""

    line: int
    separator: str
    cells: list[str]

    @property
    def names(self) -> set[str]:
        return {usual_name(cell) for cell in self.cells if cell.strip()}

    @property
    def names_a_pair(self) -> bool:
        return bool(self.names & {*PROMPTS} and self.names & {*REPLIES})


def looks_like_table(text: str) -> bool:
    """For a file whose name does not tell. A header must then name both a prompt and a reply."""
    return any(row.names_a_pair and row.separator != "|" for row in _top_rows(text))


def read_table(name: str, text: str, notes: list[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row, with its line."""
    if not (top := _top_rows(text)):
        return
    header = _header(name, top)
    if titles := sorted({row.line for row in top if row.line < header.line}):
        notes.append(f"Left out, as a title above the header: {format_names([f'line {line}' for line in titles])}.")
    named = [(cell, None) for cell in header.cells]
    columns = [column or f"column {at}" for at, (column, _) in enumerate(usual_names(named, name, "column"), 1)]
    for line, cells in _rows(name, text, header):
        if any(cell.strip() for cell in cells[len(columns) :]):
            raise BadFileError(
                f"Line {line} of {name} has {len(cells)} cells, and its header has {len(columns)}. "
                f"Text with a {header.separator!r} in it needs quotes."
            )
        is_header_again = [*map(usual_name, cells[:1])] == columns[:1] and {*map(usual_name, cells)} >= header.names
        if any(cell.strip() for cell in cells) and not (is_header_again and header.names_a_pair):
            yield line, dict(zip(columns, [*cells, *[""] * len(columns)], strict=False))


def _top_rows(text: str) -> list[_Row]:
    lines = ((number, line.strip("\n")) for number, line in enumerate(io.StringIO(text), 1))
    filled = list(islice(((n, line) for n, line in lines if line.strip(_SEPARATORS + ' "')), _LINES_SEARCHED))
    separators = _SEPARATORS
    if filled and (stated := re.fullmatch(r'"?sep=([^"])"?\1*', filled[0][1])):  # Excel's own hint
        separators, filled = stated[1], filled[1:]
    return [
        _Row(number, separator, next(csv.reader([line[:_LONGEST_HEADER]], delimiter=separator, skipinitialspace=True)))
        for number, line in filled
        for separator in separators
    ]


def _header(name: str, top: list[_Row]) -> _Row:
    def widest(line: int) -> _Row:
        return max((row for row in top if row.line == line), key=lambda row: len(row.cells))

    if pair := next((row for row in top if row.names_a_pair), None):
        return pair
    # One name alone may just be a word in the data, so it counts only if nothing but titles stand above it.
    for line in sorted({row.line for row in top}):
        row = widest(line)
        if row.names & {*PROMPTS, "text"}:
            return row
        if len(row.names) > 1:
            break
    else:
        row = widest(top[0].line)
    found = f"line {row.line} holds {format_names([repr(cell[:40]) for cell in row.cells], 4)}"
    raise BadFileError(
        f"{name} has no header row with names that can be read: {found}. Make its first row name the columns: "
        "`prompt` and `response`, `question` and `answer`, `instruction` and `output`, or `text`."
    )


def _rows(name: str, text: str, header: _Row) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    below = islice(io.StringIO(text), header.line, None)
    rows = csv.reader(below, delimiter=header.separator, skipinitialspace=True, strict=True)
    line = header.line + 1
    try:
        for cells in rows:
            yield line, cells
            line = header.line + rows.line_num + 1
    except csv.Error as error:
        raise BadFileError(f"Line {line} of {name} is not valid CSV ({error}). Check its quotes.") from None
