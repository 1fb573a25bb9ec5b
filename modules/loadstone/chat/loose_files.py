"""The small JSON and YAML files that other apps write and people edit."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

from loadstone.errors import BadFileError, LoadstoneError
from loadstone.files import lowered


@dataclass
class Imported:
    keys: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def import_each(files: Mapping[str, bytes], read: Callable[[str, bytes, Imported], None]) -> Imported:
    """A bad file is named, and holds up no other."""
    outcome = Imported()
    for name, data in files.items():
        try:
            if not data.removeprefix(b"\xef\xbb\xbf").strip():
                raise BadFileError(f"{name} is empty. Export it again.")
            read(name, data, outcome)
        except LoadstoneError as error:
            outcome.problems.append(str(error) if name in str(error) else f"{name}: {error}")
    return outcome


def parse_mapping(text: str, name: str) -> dict[str, Any]:
    """With its keys in lower case. From YAML every value is text, so that a character can be named No, or 007."""
    try:
        try:
            value = json.loads(text)
        except ValueError:
            value = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        where = f" in line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        why = getattr(error, "problem", None) or type(error).__name__
        raise BadFileError(f"{name} is neither JSON nor YAML ({why}{where}). Correct it.") from None
    if not isinstance(value, dict):
        raise BadFileError(f"{name} must hold names with values, such as `name: value` on each line.")
    return lowered(value)
