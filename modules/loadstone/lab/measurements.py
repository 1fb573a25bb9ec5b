"""What has been measured, kept between runs: one file for each."""

import json
import logging
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from loadstone.errors import BadFileError
from loadstone.files import read_record, write_object, writing_to
from loadstone.formats.spreadsheet import csv_text

log = logging.getLogger(__name__)

CHAT_CONTEXT = 4096  # tokens

_VERSION = 1


@dataclass(frozen=True)
class Measurement:
    model: str
    loader: str
    soft_prompt: str
    route: str  # the load plan's summary and notes. The name is stored and exported
    device: str
    text: str
    text_digest: str  # tells two texts of one name apart
    text_tokens: int
    window: int
    windows: int
    skip: int
    perplexity: float
    perplexity_error: float
    reference: str | None  # none in the reference's own measurement
    mean_kl: float | None
    top_agreement: float | None
    prompt_tokens_per_second: float
    reply_tokens_per_second: float | None
    load_seconds: float
    peak_ram_bytes: int
    gpu_bytes: int
    file_bytes: int
    measured: str  # the local time, in ISO 8601
    options: str = ""  # those given for this measurement, as name=value
    chat_bytes: int = 0  # of its GPU, or else RAM: the peak, and the rest of the cache for CHAT_CONTEXT

    @property
    def title(self) -> str:
        return title_of(self.model, self.loader, self.soft_prompt, self.options)


def title_of(model: str, loader: str, soft_prompt: str, options: str) -> str:
    title = f"{model} on {loader}"
    if soft_prompt:
        title += f" with {soft_prompt}"
    return f"{title} ({options})" if options else title


class Measurements:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add(self, measurement: Measurement) -> None:
        with writing_to(self._folder, "--data-dir"):
            write_object(self._folder / f"{time.time_ns()}.json", {"version": _VERSION, **asdict(measurement)})

    def all(self) -> list[Measurement]:
        """Every measurement that is kept, oldest first."""
        return [*self._read().values()]

    def forget(self, unwanted: Sequence[Measurement]) -> None:
        with writing_to(self._folder, "--data-dir"):
            for path in (path for path, one in self._read().items() if one in unwanted):
                path.unlink(missing_ok=True)

    def fingerprint(self) -> int:
        """A number that changes when a measurement is added or forgotten."""
        return self._folder.stat().st_mtime_ns if self._folder.exists() else 0

    def _read(self) -> dict[Path, Measurement]:
        found = {}
        for path in sorted(self._folder.glob("[!.]*.json")):
            try:
                found[path] = read_record(path, Measurement, _VERSION, "Update this one, or delete it.")
            except BadFileError as error:
                log.warning("A measurement is left out. %s", error)
        return found


def as_json(measurements: Sequence[Measurement]) -> str:
    return json.dumps([asdict(one) for one in measurements], indent=2) + "\n"


def as_csv(measurements: Sequence[Measurement]) -> str:
    header = [field.name for field in fields(Measurement)]
    return csv_text([header, *(vars(one).values() for one in measurements)])
