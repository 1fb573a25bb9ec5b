"""Where a model's calibration is kept. The lab writes it, and the 8-bit cache reads it."""

import hashlib
from pathlib import Path

from loadstone.errors import LoadError
from loadstone.files import read_object, safe_file_name
from loadstone.models.catalog.entry import ModelEntry
from loadstone.models.loaders.base import LoadContext
from loadstone.settings import Settings

CALIBRATION_NAME, CALIBRATION_VERSION = "calibration.json", 1


def calibration_folder(settings: Settings, name: str) -> Path:
    digest = hashlib.sha256(ascii(name).encode()).hexdigest()[:8]
    return settings.data_dir / "lab" / "calibrations" / f"{safe_file_name(name)}-{digest}"


def weights_fingerprint(entry: ModelEntry) -> str:
    """It outlasts a move of the model folder."""
    facts = [(path.name, path.stat().st_size, int(path.stat().st_mtime)) for path in entry.files]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


def cache_ranges(context: LoadContext) -> Path:
    """The folder with the ranges of the model's keys and values."""
    name, cure = (
        context.entry.name,
        "Calibrate it in the Lab tab, or with `loadstone calibrate`; or switch cache_8bit off.",
    )
    record = read_object((folder := calibration_folder(context.settings, name)) / CALIBRATION_NAME, optional=True)
    if record.get("version") != CALIBRATION_VERSION:
        raise LoadError(f"An 8-bit cache needs the ranges of the keys and values of {name}. {cure}")
    if record.get("stamp") != weights_fingerprint(context.entry):
        raise LoadError(f"The weights of {name} have changed since it was calibrated. {cure}")
    return folder
