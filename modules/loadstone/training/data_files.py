"""Reads training data as people keep it. The content tells the format, and every fault names its line."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from importlib import resources
from pathlib import PurePath
from typing import Any

from loadstone.errors import BadFileError
from loadstone.files import decode_text, without_fence
from loadstone.training.examples import Dataset, Example
from loadstone.training.records import RecordReader, usual_names
from loadstone.training.tables import looks_like_table, read_table
from loadstone.units import format_names

EXAMPLE_FILE = "pirate.jsonl"

_PASSAGE_CHARACTERS = 500
_BREAKS = (r"\n\s*\n", r"(?<=[.!?。])\s+|(?<=。)", r"\n", r"\s")  # paragraphs, sentences, lines, words
_TABLES, _JSON = (".csv", ".tsv"), (".json", ".jsonl", ".ndjson")
_PLAIN = (".txt", ".tab", "")  # spreadsheets save tables under these too
_NOT_TEXT = (b"PK\x03\x04", b"%PDF", b"PAR1", b"\x1f\x8b")
_LONGEST_INDENT = 100
_LISTS = ("data", "train", "examples", "rows")  # under which a file may keep its records
_SPACE = re.compile(r"\s*")

Records = Iterator[tuple[int, Any]]  # each with its line


def bundled(name: str) -> bytes:
    return (resources.files("loadstone.training") / "bundled" / name).read_bytes()


def bundled_example(*, replies: bool = True) -> Dataset:
    return read_dataset(EXAMPLE_FILE, bundled(EXAMPLE_FILE), replies=replies)


def bundled_questions() -> Dataset:
    return replace(
        read_dataset("questions.txt", bundled("questions.txt"), replies=False), name="the built-in questions"
    )


def general_questions(*, only_facts: bool) -> list[Example]:
    """To rehearse. Two in three ask for a fact, as those are what a prefix takes for questions on its own subject."""
    facts = read_dataset("facts.txt", bundled("facts.txt"), replies=False).examples
    if only_facts:
        return [*facts]
    others = bundled_questions().examples
    others = (*others[::2], *others[1::2])  # a short run, too, gets some from all through the file
    return [example for three in zip(facts[::2], facts[1::2], others, strict=False) for example in three]


def holds_records(name: str, data: bytes) -> bool:
    """Whether it is a file of examples, and not a document."""
    suffix = PurePath(name).suffix.lower()
    if suffix in _PLAIN and not data.startswith(_NOT_TEXT):
        return looks_like_table(_text(name, data, []))
    return suffix in (*_TABLES, *_JSON)


def read_dataset(name: str, data: bytes, *, replies: bool = True) -> Dataset:
    """Without `replies`, only the users' messages matter, and plain text has one on each line."""
    suffix, notes = PurePath(name).suffix.lower(), list[str]()
    text, reader = _text(name, data, notes), RecordReader(name, replies)
    bare = without_fence(text)
    if suffix in _JSON or re.match(r'\s*(\[\s*)*\{\s*"', bare):
        records = _json(name, bare, notes)
    elif suffix in _TABLES or (suffix in _PLAIN and looks_like_table(bare)):
        records = read_table(name, bare, notes)
    elif replies:
        records = ((line, {"text": passage}) for line, passage in _passages(text))
    else:
        records = ((number, {"prompt": line}) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    examples = [example for line, record in records if (example := reader.read(f"line {line}", record))]
    if examples and examples[0].text:
        examples = [Example(whole.where, text=passage) for whole in examples for _, passage in _passages(whole.text)]
    if not examples:
        raise BadFileError(f"{name} has no examples in it. {' '.join(reader.notes) or 'Add a few dozen.'}")
    return Dataset(name, reader.kind, tuple(examples), (*notes, *reader.notes))


def _text(name: str, data: bytes, notes: list[str]) -> str:
    if data.startswith(_NOT_TEXT):
        raise BadFileError(f"{name} is not a text file. Save it as plain text, CSV or JSONL.")
    text = decode_text(data, name, notes)
    if (nul := text.find("\0")) >= 0:
        line = text.count("\n", 0, nul) + 1
        raise BadFileError(f"Line {line} of {name} has a NUL character, which is not text. Save it as plain text.")
    return text.replace("\r", "\n").removesuffix("\x1a")  # which `copy` on Windows adds to files that it joins


def _json(name: str, text: str, notes: list[str]) -> Records:
    """One value on each line, or a list of them, or an object around that list."""
    values = list(_values(name, text, 0, None))
    if len(values) != 1:
        yield from values
        return
    line, value = values[0]
    lists = [key for key, held in value.items() if isinstance(held, list)] if isinstance(value, dict) else []
    wrapped = [key for key in _LISTS if key in lists]
    if wrapped and (opening := re.search(rf'"\s*{wrapped[0]}\s*"\s*:\s*\[', text, re.IGNORECASE)):
        if others := [key for key in value if key != wrapped[0]]:
            notes.append(f"Only `{wrapped[0]}` is read. These fields beside it are not used: {format_names(others)}.")
        yield from _values(name, text, opening.end(), "]")
    elif isinstance(value, list):
        yield from _values(name, text, text.index("[") + 1, "]")
    else:
        yield line, value


def _values(name: str, text: str, at: int, closing: str | None) -> Records:
    def record(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return dict(usual_names(pairs, f"Line {line} of {name}", "field"))

    # Numbers stay as they were written: 1.50 is not 1.5. NaN is how pandas writes an empty cell.
    decoder = json.JSONDecoder(object_pairs_hook=record, parse_float=str, parse_int=str, parse_constant=lambda _: None)
    line, counted = 1, 0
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
        except RecursionError:
            raise BadFileError(f"Line {line} of {name} is nested too deep.") from None
        yield line, value
        at = _past_space(text, at)
        at += text[at : at + 1] == ","


def _past_space(text: str, at: int) -> int:
    match = _SPACE.match(text, at)
    return match.end() if match else at


def _passages(text: str) -> Iterator[tuple[int, str]]:
    """Text in pieces that are short enough to learn from quickly. Only the space between them is dropped."""
    start, line, counted = 0, 1, 0
    while (first := _past_space(text, start)) < len(text):
        line_start = text.rfind("\n", start, first) + 1
        is_indent = (line_start or not start) and first - line_start <= _LONGEST_INDENT
        start = line_start if is_indent else first
        window = text[start : start + _PASSAGE_CHARACTERS]
        ends = (m.start() for pattern in _BREAKS for m in reversed([*re.finditer(pattern, window)]))
        fits = start + len(window) == len(text)
        end = len(window) if fits else next((end for end in ends if end >= len(window) // 3), len(window))
        line, counted = line + text.count("\n", counted, start), start
        yield line, window[:end].rstrip()
        start += end
