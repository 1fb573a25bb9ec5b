"""The small JSON and YAML files that other apps write and people edit."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

from loadstone.errors import BadFileError, LoadstoneError
from loadstone.files import decode_text, whole_text, without_fence
from loadstone.units import format_names

_MOST_NAMED = 40
_NO_BREAK_AFTER_KEY = re.compile(r"^(\w+:)\xa0", re.MULTILINE)  # as text copied from a web page has


@dataclass
class Imported:
    keys: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def import_each(files: Mapping[str, bytes], add: Callable[[str, bytes, list[str]], list[str]]) -> Imported:
    """`add` stores one file and returns its keys. A bad file is named, counts for nothing, and holds up no other."""
    outcome = Imported()
    for name, data in files.items():
        notes: list[str] = []
        try:
            outcome.keys += add(name, data, notes)
        except LoadstoneError as error:
            outcome.problems.append(str(error) if name in str(error) else f"{name}: {error}")
        else:
            outcome.notes += dict.fromkeys(notes)
    return outcome


def text_of(file: str, data: bytes, notes: list[str]) -> str:
    text = without_fence(decode_text(data, file, notes).replace("\r", "\n"))
    if not text.strip():
        raise BadFileError(f"{file} is empty. Export it again.")
    return text


def note_unused(file: str, keys: Collection[str], notes: list[str]) -> None:
    if keys:
        names = format_names([whole_text(key[:60]) for key in dict.fromkeys(keys)], _MOST_NAMED)
        notes.append(f"These keys of {file} have no effect here: {names}.")


def unknown_keys(fields: Mapping[str, Any], known: Collection[str]) -> list[str]:
    """Those with something in them."""
    return [key for key, value in fields.items() if key not in known and value not in (None, "", [], {})]


def plain_keys(file: str, pairs: Iterable[tuple[object, Any]]) -> dict[str, Any]:
    """`Top K` and `top-k` become `top_k`. Of two values for one key, neither is chosen in silence."""
    fields: dict[str, Any] = {}
    for given, value in pairs:
        key = re.sub(r"[\s-]+", "_", str(given).strip().lower())
        if fields.setdefault(key, value) is not value and not (_is_scalar(value) and fields[key] == value):
            raise BadFileError(f"{file} gives {whole_text(key[:60])} twice. Keep one of them.")
    return fields


def parse_mapping(text: str, name: str) -> dict[str, Any]:
    """With plain keys. From YAML every value is text, so that a character can be named No, or 007."""
    try:
        try:
            value = json.loads(text, object_pairs_hook=_Pairs)
        except ValueError:
            value = yaml.load(_NO_BREAK_AFTER_KEY.sub(r"\1 ", text), _TextLoader)
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        where = f" in line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        why = getattr(error, "problem", None) or type(error).__name__
        raise BadFileError(f"{name} is neither JSON nor YAML ({why}{where}). Correct it.") from None
    if not isinstance(value, _Pairs):
        raise BadFileError(f"{name} must hold names with values, such as `name: value` on each line.")
    return plain_keys(name, value.pairs)


def _is_scalar(value: object) -> bool:
    return not isinstance(value, list | dict)  # YAML's aliases can make a small file's lists too large to compare


class _Pairs(dict[Any, Any]):
    """A mapping that also remembers the keys that were repeated."""

    def __init__(self, pairs: list[tuple[Any, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


class _TextLoader(yaml.BaseLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> _Pairs:
        return _Pairs([(self.construct_object(key, deep), self.construct_object(one, deep)) for key, one in node.value])

    def construct_scalar(self, node: yaml.ScalarNode) -> Any:
        is_null = node.style is None and node.value in ("null", "~")
        return None if is_null else super().construct_scalar(node)
