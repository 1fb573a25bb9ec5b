"""Named sampling parameters, and text-generation-webui's files of them."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loadstone.chat.loose_files import Imported, import_each, parse_mapping
from loadstone.chat.shelf import Shelf
from loadstone.engine.messages import BREAKERS, SAMPLING_RANGES, Sampling
from loadstone.errors import BadFileError, LoadstoneError
from loadstone.files import decode_text, whole_text

PARAMETERS = (*SAMPLING_RANGES, BREAKERS)
_ASSIGNMENT = re.compile(r"\s*(\w+)\s*=\s*(.*?)[\s,]*")
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_OLD_TOP_K, _OLD_HOTTEST = 50, 1.99  # as the .txt presets of 2023 were read


def complete_sampling(values: dict[str, Any]) -> dict[str, Any]:
    """Every parameter, checked, as JSON holds it. What is not given leaves the distribution as it is."""
    if unknown := values.keys() - {*PARAMETERS}:
        raise LoadstoneError(f"There is no sampling parameter named {min(unknown)}.")
    sampling = Sampling.of(values)
    return {name: getattr(sampling, name) for name in SAMPLING_RANGES} | {BREAKERS: [*sampling.dry_sequence_breakers]}


@dataclass
class Preset:
    name: str
    sampling: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.sampling = complete_sampling(self.sampling)


class Presets(Shelf[Preset]):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, Preset)

    def keep(self, name: str, sampling: dict[str, Any]) -> str:
        """In the place of any preset of that name."""
        return self.save(Preset(name.strip(), sampling), self.find(name))

    def import_files(self, files: dict[str, bytes]) -> Imported:
        def read(file: str, data: bytes, outcome: Imported) -> None:
            name, sampling, unused = read_preset(file, data)
            outcome.keys.append(self.add(name, lambda free: Preset(free, sampling)))
            if unused:
                outcome.notes.append(f"These keys of {file} have no effect here: {', '.join(unused)}.")

        return import_each(files, read)


def read_preset(file: str, data: bytes) -> tuple[str, dict[str, Any], list[str]]:
    """Its name, its parameters, and the keys that have no effect here."""
    text, name = decode_text(data, file), Path(file).stem.strip() or "Preset"
    lines = [line for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    assignments = [_ASSIGNMENT.fullmatch(line.partition("#")[0]) for line in lines]
    if is_old := any(assignments[:1]):
        if None in assignments:
            raise BadFileError(f"In {file}, '{lines[assignments.index(None)][:60]}' should be written as name=value.")
        given: dict[str, Any] = {match[1].lower(): match[2] for match in assignments if match}
    else:
        given = parse_mapping(text, file)
    if isinstance(given.get("sampling"), dict):  # one of our own
        name, given = str(given.get("name") or name), given["sampling"]
    sampling: dict[str, Any] = {key: _number(file, key, given[key]) for key in SAMPLING_RANGES if key in given}
    sampling |= {BREAKERS: given[BREAKERS]} if BREAKERS in given else {}
    if not sampling and "do_sample" not in given:
        raise BadFileError(f"{file} has no sampling parameter that Loadstone knows, such as temperature or top_p.")
    if is_old:
        sampling |= {"top_k": sampling.get("top_k", _OLD_TOP_K)}
        sampling |= {"temperature": min(sampling.get("temperature", 1), _OLD_HOTTEST)}
    samples = given.get("do_sample", True)
    if not isinstance(samples, str | int) or str(samples).strip().lower() not in _TRUTHS:
        raise BadFileError(f"In {file}, do_sample must be true or false.")
    sampling |= {} if _TRUTHS[str(samples).strip().lower()] else {"temperature": 0}
    unused = [whole_text(key) for key in given if key not in (*PARAMETERS, "do_sample")]
    return whole_text(name), complete_sampling(sampling), unused


def _number(file: str, key: str, value: object) -> float:
    try:
        if isinstance(value, str | int | float):
            return float(str(value).strip("'\"").replace(",", "."))
    except ValueError:
        pass
    raise BadFileError(f"In {file}, {key} must be a number.")
