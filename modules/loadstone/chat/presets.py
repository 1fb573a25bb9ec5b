"""Named sampling parameters, and text-generation-webui's files of them."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loadstone.chat.importers.loose_files import Imported, import_each, note_unused, parse_mapping, plain_keys, text_of
from loadstone.chat.json_store import JsonStore
from loadstone.engine.sampling import BREAKERS, NUMBERS, PARAMETERS, Sampling
from loadstone.errors import BadFileError, LoadstoneError
from loadstone.files import whole_text

_ASSIGNMENT = re.compile(r"\s*(\w+)\s*=\s*(.*?)[\s,]*")
_TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_IN_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,.'\s])\d{3}(\1\d{3})*")
_OLD_TOP_K, _OLD_HOTTEST = 50, 1.99  # as the .txt presets of 2023 were read


def complete_sampling(values: dict[str, Any]) -> dict[str, Any]:
    """Every parameter, checked, as JSON holds it. What is not given leaves the distribution as it is."""
    if unknown := values.keys() - {*PARAMETERS}:
        raise LoadstoneError(f"There is no sampling parameter named {min(unknown)}.")
    sampling = Sampling.of(values)
    return {name: getattr(sampling, name) for name in NUMBERS} | {BREAKERS: [*sampling.dry_sequence_breakers]}


@dataclass
class Preset:
    name: str
    sampling: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.sampling = complete_sampling(self.sampling)


class Presets(JsonStore[Preset]):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, Preset)

    def keep(self, name: str, sampling: dict[str, Any]) -> str:
        """Saves a preset, in the place of any that has its name and that this person may change. Returns its key."""
        if (key := self.find(name)) and not self.may_change(key):
            return self.add(name, lambda free: Preset(free, sampling))
        return self.save(Preset(name.strip(), sampling), key)

    def import_files(self, files: dict[str, bytes]) -> Imported:
        def add(file: str, data: bytes, notes: list[str]) -> list[str]:
            name, sampling = read_preset(file, data, notes)
            return [self.add(name, lambda free: Preset(free, sampling))]

        return import_each(files, add)


def read_preset(file: str, data: bytes, notes: list[str]) -> tuple[str, dict[str, Any]]:
    """The name and the parameters in a preset file: YAML, JSON, or name=value lines."""
    text, name = text_of(file, data, notes), Path(file).stem.strip() or "Preset"
    lines = [line for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    assignments = [_ASSIGNMENT.fullmatch(line.partition("#")[0]) for line in lines]
    if is_old := any(assignments[:1]):
        if None in assignments:
            raise BadFileError(f"In {file}, '{lines[assignments.index(None)][:60]}' should be written as name=value.")
        given = plain_keys(file, [(match[1], match[2]) for match in assignments if match])
    else:
        given = parse_mapping(text, file)
    if isinstance(given.get("sampling"), dict):  # one of our own
        name, given = str(given.get("name") or name), plain_keys(file, given["sampling"].items())
    if digits := next((key for key in given if key.isdecimal()), None):  # YAML reads {a: 1,000} as two keys
        raise BadFileError(f"In {file}, a comma splits the number that ends in {digits[:20]}. Write it with none.")
    sampling: dict[str, Any] = {key: _number(file, key, given[key]) for key in NUMBERS if key in given}
    if BREAKERS in given:
        sampling[BREAKERS] = given[BREAKERS]
    if not sampling and "do_sample" not in given:
        raise BadFileError(f"{file} has no sampling parameter that Loadstone knows, such as temperature or top_p.")
    if is_old:
        sampling |= {"top_k": sampling.get("top_k", _OLD_TOP_K)}
        sampling |= {"temperature": min(sampling.get("temperature", 1), _OLD_HOTTEST)}
    samples = given.get("do_sample", True)
    if not isinstance(samples, str | int) or str(samples).strip().lower() not in _TRUTHS:
        raise BadFileError(f"In {file}, do_sample must be true or false.")
    if not _TRUTHS[str(samples).strip().lower()]:
        sampling["temperature"] = 0
    note_unused(file, [key for key in given if key not in (*PARAMETERS, "do_sample")], notes)
    return whole_text(name), complete_sampling(sampling)


def _number(file: str, key: str, value: object) -> float:
    """A comma is a decimal point, except in a count: no other parameter can reach a thousand."""
    text = whole_text(str(value)).strip("'\" ") if isinstance(value, str | int | float) else ""
    if NUMBERS[key].is_whole and (grouped := _IN_THOUSANDS.fullmatch(text)):
        if grouped[1] == "." and not grouped[2]:
            raise BadFileError(
                f"In {file}, {key} is {text}, which can be read in two ways. Write it with digits alone."
            )
        text = text.replace(grouped[1], "")
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        raise BadFileError(f"In {file}, {key} must be a number{f', not {text[:40]}' if text else ''}.") from None
    if NUMBERS[key].is_whole and not number.is_integer():
        raise BadFileError(f"In {file}, {key} must be a whole number, not {text[:40]}.")
    return number
