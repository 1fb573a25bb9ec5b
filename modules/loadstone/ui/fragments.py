"""Fills the HTML templates. Jinja escapes every value that is not marked as markup."""

import zlib
from functools import cache
from typing import Any

import jinja2

from loadstone.units import format_bytes, format_count, format_seconds


@cache
def _macros(file: str) -> Any:
    loader = jinja2.PackageLoader("loadstone.ui")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "bytes": format_bytes,
        "short": format_count,
        "commas": "{:,}".format,
        "seconds": format_seconds,
        "checksum": lambda text: zlib.crc32(text.encode()),
    }
    return environment.get_template(f"{file}.html").module


def fragment(name: str, /, **values: object) -> str:
    """`name` is a template file and a macro in it, such as "chat.message"."""
    file, macro = name.split(".")
    # A file's name need not be valid text.
    return str(getattr(_macros(file), macro)(**values)).encode(errors="replace").decode()
