"""Reads training data as people keep it. The content tells the format, and every fault names its line."""

import csv
import io
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from importlib import resources
from pathlib import PurePath
from typing import Any

from loadstone.errors import BadFileError
from loadstone.files import decode_text
from loadstone.studio.examples import Dataset, Example
from loadstone.studio.records import RecordReader

EXAMPLE_FILE = "pirate.jsonl"

_PASSAGE_CHARACTERS = 500
_BREAKS = (r"\n\s*\n", r"(?<=[.!?。])\s+|(?<=。)", r"\n", r"\s")  # paragraphs, sentences, lines, words
_TABLES, _JSON = (".csv", ".tsv"), (".json", ".jsonl", ".ndjson")
RECORD_SUFFIXES = (*_TABLES, *_JSON)
_LISTS = ("data", "train", "examples", "rows")  # under which a file may keep its records
_SPACE = re.compile(r"\s*")

Records = Iterator[tuple[int, Any]]  # each with its line


def bundled(name: str) -> bytes:
    return (resources.files("loadstone.studio") / "bundled" / name).read_bytes()


def bundled_example(*, replies: bool = True) -> Dataset:
    return read_dataset(EXAMPLE_FILE, bundled(EXAMPLE_FILE), replies=replies)


def bundled_questions() -> Dataset:
    return replace(
        read_dataset("questions.txt", bundled("questions.txt"), replies=False), name="the built-in questions"
    )


def read_dataset(name: str, data: bytes, *, replies: bool = True) -> Dataset:
    """Without `replies`, only the users' messages matter, and plain text has one on each line."""
    suffix = PurePath(name).suffix.lower()
    if data.startswith((b"PK\x03\x04", b"%PDF", b"PAR1", b"\x1f\x8b")):
        raise BadFileError(f"{name} is not a text file. Save it as plain text, CSV or JSONL.")
    text = decode_text(data, name).replace("\r", "\n")
    if "\0" in text:
        raise BadFileError(f"{name} is not UTF-8 text. Save it as UTF-8.")
    reader = RecordReader(name, replies)
    if suffix in _TABLES:
        records = _table(name, text)
    elif suffix in _JSON or re.match(r'\s*(\[\s*)*\{\s*"', text):
        records = _json(name, text)
    elif replies:
        records = ((line, {"text": passage}) for line, passage in _passages(text))
    else:
        records = ((number, {"prompt": line}) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    examples = [example for line, record in records if (example := reader.read(f"line {line}", record))]
    if examples and examples[0].text:
        examples = [Example(whole.where, text=passage) for whole in examples for _, passage in _passages(whole.text)]
    if not examples:
        raise BadFileError(f"{name} has no examples in it. {' '.join(reader.notes) or 'Add a few dozen.'}")
    return Dataset(name, reader.kind, tuple(examples), reader.notes)


def _json(name: str, text: str) -> Records:
    """One value on each line, or a list of them, or an object around that list."""
    values = list(_values(name, text, 0, None))
    if len(values) != 1:
        yield from values
        return
    line, value = values[0]
    wrapped = [key for key in _LISTS if isinstance(value, dict) and isinstance(value.get(key), list)]
    if wrapped and (opening := re.search(rf'"{wrapped[0]}"\s*:\s*\[', text)):
        yield from _values(name, text, opening.end(), "]")
    elif isinstance(value, list):
        yield from _values(name, text, text.index("[") + 1, "]")
    else:
        yield line, value


def _values(name: str, text: str, at: int, closing: str | None) -> Records:
    decoder, line, counted = json.JSONDecoder(), 1, 0
    while (at := _past_space(text, at)) < len(text) and text[at] != closing:
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            # A line that lacks its end is noticed only on the next one.
            unclosed = "\n" in text[at : error.pos] and re.match(r"[{\[].*\w.*\n\s*(\{|$)", text[at : error.pos + 1])
            raise BadFileError(
                f"Line {line if unclosed else error.lineno} of {name} is not valid JSON: {error.msg}. Correct it."
            ) from None
        except (RecursionError, ValueError):
            raise BadFileError(f"Line {line} of {name} is nested too deep, or has too long a number.") from None
        yield line, value
        at = _past_space(text, at)
        at += text[at : at + 1] == ","


def _past_space(text: str, at: int) -> int:
    match = _SPACE.match(text, at)
    return match.end() if match else at


def _table(name: str, text: str) -> Records:
    first = next((line for line in text.split("\n") if line.strip(" ,;\t|")), "")
    stated = re.fullmatch(r"sep=(.)", first)  # Excel's own hint
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiter = stated[1] if stated else max(",;\t|", key=first.count)
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    line = 1
    try:
        for row in rows:
            if not any(cell.strip() for cell in row) or (not header and stated and row == ["sep=", ""]):
                pass
            elif not header:
                header = row
            elif any(cell.strip() for cell in row[len(header) :]):
                raise BadFileError(
                    f"Line {line} of {name} has {len(row)} cells, and its first row has {len(header)}. "
                    f"The first row must name the columns, and text with a {delimiter!r} in it needs quotes."
                )
            else:
                yield line, dict(zip(header, [*row, *[""] * len(header)], strict=False))
            line = rows.line_num + 1
    except csv.Error as error:
        raise BadFileError(f"Line {line} of {name} is not valid CSV ({error}). Check its quotes.") from None


def _passages(text: str) -> Iterator[tuple[int, str]]:
    """Text in pieces that are short enough to learn from quickly. Only the space between them is dropped."""
    start, line, counted = 0, 1, 0
    while (start := _past_space(text, start)) < len(text):
        window = text[start : start + _PASSAGE_CHARACTERS]
        ends = (m.start() for pattern in _BREAKS for m in reversed([*re.finditer(pattern, window)]))
        fits = start + len(window) == len(text)
        end = len(window) if fits else next((end for end in ends if end >= len(window) // 3), len(window))
        line, counted = line + text.count("\n", counted, start), start
        yield line, window[:end].rstrip()
        start += end
