"""settings.json: its version, and the extensions that it enables. remotes.py and stored_flags.py read the rest."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from loadstone.errors import BadFileError
from loadstone.files import lowered, read_object
from loadstone.units import format_names

log = logging.getLogger(__name__)

_VERSION = 1
_LISTS = ("extensions", "default_extensions", "chat_default_extensions")  # the last two are text-generation-webui's


def read_settings_file(path: Path, *, must_exist: bool) -> dict[str, Any]:
    stored = {key.strip(): value for key, value in read_object(path, optional=not must_exist).items()}
    if str(lowered(stored).get("version", _VERSION)) != str(_VERSION):
        raise BadFileError(f"{path} is for another version of Loadstone. This one reads version {_VERSION}.")
    return stored


def enabled_extensions(flags: Sequence[str], stored: dict[str, Any], path: Path) -> tuple[str, ...]:
    """The command line's first."""
    names = list(flags)
    for key in _LISTS:
        listed = lowered(stored).get(key) or []
        listed = [listed] if isinstance(listed, str) else listed
        if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
            raise BadFileError(f'In {path.name}, {key} must be a list of names, such as ["documents"].')
        names += listed
    return tuple(dict.fromkeys(name.strip() for text in names for name in text.split(",") if name.strip()))


def warn_of_unknown(stored: dict[str, Any], extensions: Sequence[str], path: Path) -> None:
    prefixes = tuple(f"{name.lower()}-" for name in extensions)  # each extension checks its own
    unknown = [key for key in lowered(stored) if key not in ("version", "remotes", "mcpservers", *_LISTS)]
    warn_of_no_effect([key for key in unknown if not key.startswith(prefixes)], path)


def warn_of_no_effect(keys: Sequence[str], path: Path) -> None:
    if keys:
        log.warning("These settings in %s mean nothing here, and have no effect: %s.", path, format_names(keys, 12))
