"""For how long Ollama's clients ask a model to stay loaded."""

import math
import re
from typing import Annotated

from pydantic import BeforeValidator

from loadstone.errors import LoadstoneError

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"\d{1,20}(?:\.\d{0,20})?|\.\d{1,20}"
_TERM = re.compile(f"({_NUMBER})({'|'.join(_SECONDS)})")
_DURATION = re.compile(f"[+-]?(?:(?:{_TERM.pattern}){{1,8}}|{_NUMBER})")


def seconds_of(value: object) -> float | None:
    """From seconds, or from a duration as Go writes it. One below zero is for ever."""
    if value is None or value == "":
        return None
    text = f"{value:f}" if isinstance(value, float) else str(value).strip()
    if not _DURATION.fullmatch(text):
        raise LoadstoneError('`keep_alive` must be a number of seconds, or a duration such as "10m" or "1h30m".')
    terms = _TERM.findall(text)
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in terms) if terms else float(text)
    return math.inf if seconds and text.startswith("-") else abs(seconds)


KeepAlive = Annotated[float | None, BeforeValidator(seconds_of, json_schema_input_type=float | str | None)]
