"""The addresses of other servers. They come from the command line and the settings file, and from nowhere else."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from loadstone.cli.settings_file import read_settings_file, warn_of_no_effect
from loadstone.errors import BadFileError, LoadstoneError
from loadstone.files import lowered
from loadstone.settings import Remote

_NAME = re.compile(r"\w[\w.-]{0,63}")
_KEY_VARIABLE = "LOADSTONE_REMOTE_API_KEY"
_EXAMPLE = '{"remotes": {"office": {"url": "http://office:8000/v1", "api_key": "..."}}}'


def read_remotes(flags: Sequence[str], file: Path, *, must_exist: bool) -> tuple[Remote, ...]:
    """A flag takes the place of the file's remote of the same name."""
    remotes = {remote.name: remote for remote in _from_file(file, must_exist)}
    given = []
    for text in flags:
        name, _, url = text.partition("=") if re.match(r"[^:/]*=", text) else ("remote", "", text)
        given.append(_remote(name, url, os.environ.get(_KEY_VARIABLE), "--remote"))
    if len({remote.name for remote in given}) < len(given):
        raise LoadstoneError("Each --remote needs a name of its own. Write them like --remote office=URL.")
    return tuple((remotes | {remote.name: remote for remote in given}).values())


def _from_file(path: Path, must_exist: bool) -> list[Remote]:
    listed = lowered(read_settings_file(path, must_exist=must_exist)).get("remotes") or {}
    if not isinstance(listed, dict) or not all(isinstance(one, str | dict) for one in listed.values()):
        raise BadFileError(f"The remotes in {path.name} must be written like {_EXAMPLE}.")
    remotes, unknown = [], []
    for name, one in listed.items():
        values = {"url": one} if isinstance(one, str) else lowered(one)
        remotes.append(_remote(name, values.pop("url", None), values.pop("api_key", None), path.name))
        unknown += [f"{name}.{key}" for key in values]
    warn_of_no_effect(unknown, path)
    return remotes


def _remote(name: str, url: object, key: object, where: str) -> Remote:
    if not _NAME.fullmatch(name := name.strip()):
        raise LoadstoneError(f"{where}: '{name}' cannot name a remote. Use letters, digits, dots and hyphens.")
    if key is not None and not (isinstance(key, str) and key.isascii() and key.strip().isprintable()):
        raise LoadstoneError(f"{where}: the key of {name} must be ASCII text.")
    text = url.strip() if isinstance(url, str) else ""
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        if not usable or parts.query or parts.fragment or not text.isprintable() or " " in text:
            raise ValueError
    except ValueError:
        raise LoadstoneError(f"{where}: the address of {name} should look like http://office:8000/v1.") from None
    if "@" in parts.netloc:  # every user sees the address
        raise LoadstoneError(f"{where}: the address of {name} holds a password. Use api_key, or {_KEY_VARIABLE}.")
    path = re.sub(r"(/chat)?/completions$|/models$", "", parts.path.rstrip("/")) or "/v1"
    return Remote(name, f"{parts.scheme}://{parts.netloc}{path}", (key or "").strip() or None)
