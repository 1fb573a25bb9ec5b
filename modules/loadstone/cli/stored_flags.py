"""The flags that settings.json holds. Any flag of `serve` may stand there, and the command line outranks it."""

import argparse
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from loadstone.cli.common import absolute_path
from loadstone.cli.parser import Parser
from loadstone.cli.settings_file import read_settings_file
from loadstone.errors import BadFileError
from loadstone.settings import home_folder

_NOT_MIRRORED = ("settings", "extensions", "trust_remote_code")  # no file may allow a model's code
_GUARDS = ("api_key", "gradio_auth_path")
_YES, _NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


def fill_from_settings(flags: argparse.Namespace, words: list[str], parser: Parser, server: Parser) -> None:
    """Adds to `flags` those in the file that the command's `parser` takes, and that its `words` do not have.

    It notes the file as `settings_file`, and as `mirrored` those of its keys that are flags of the `server`.
    `origins` says what set each flag: itself, or the file.
    """
    file = flags.settings or (flags.data_dir or home_folder() / "data") / "settings.json"
    stored, own, known = read_settings_file(file, must_exist=bool(flags.settings)), _by_key(parser), _by_key(server)
    flags.settings_file, flags.mirrored = file, [key for key in stored if _name(key) in known]
    typed = {word.partition("=")[0] for word in words}
    given = {action.dest for flag, action in parser.settable.items() if flag in typed}
    flags.origins = {action.dest: flag for flag, action in parser.settable.items() if flag in typed}
    _check_guards(stored, [name for name in _GUARDS if name in own and name not in given], file)
    typed_limits, flags.limit = flags.limit, []
    for key in flags.mirrored:
        flag = own.get(_name(key))
        if flag is None or stored[key] in (None, ""):
            continue
        action = parser.settable[flag]
        if action.dest in given and action.dest != "limit":
            continue
        flags.origins.setdefault(action.dest, file.name)
        try:
            _, left = parser.file_parser.parse_known_args(_arguments(flag, action, stored[key], file.parent), flags)
            if left:
                raise ValueError(f"it cannot be {left[0]}")
        except (argparse.ArgumentError, ValueError) as error:
            why = error.message if isinstance(error, argparse.ArgumentError) else error
            raise BadFileError(f"In {file.name}, {key} is wrong: {why}. It takes what {flag} does.") from None
    flags.limit += typed_limits  # the last of a name stands


def _by_key(parser: Parser) -> dict[str, str]:
    """The flags that the file may hold, by their names there."""
    return {_name(flag): flag for flag in parser.settable if _name(flag) not in _NOT_MIRRORED}


def _check_guards(stored: dict[str, Any], guards: list[str], file: Path) -> None:
    """Any other setting that is blank or misspelt is passed over. For these, that would start an open server."""
    for key, value in stored.items():
        if value is None or not (meant := get_close_matches(_name(key), guards, 1, 0.85)):
            continue
        if _name(key) != meant[0]:
            raise BadFileError(f"{file.name} has a setting {key}, which guards nothing. Call it {meant[0]}.")
        if isinstance(value, bool) or value in ([], {}) or not str(value).strip():
            raise BadFileError(f"In {file.name}, {key} has no text. Fill it in, or remove it to have no sign-in.")


def _name(text: str) -> str:
    return text.strip().lstrip("-").lower().replace("-", "_")


def _arguments(flag: str, action: argparse.Action, value: object, folder: Path) -> list[str]:
    """A value of the file, as it would be written on the command line."""
    if isinstance(value, dict):
        value = [f"{name}={_word(one)}" for name, one in value.items()]
    words = [_word(one) for one in (value if isinstance(value, list) else [value])]
    if action.type in (Path, absolute_path):
        words = [str(folder / Path(word).expanduser()) for word in words]
    if action.nargs in (0, "*"):  # a switch, or a classic flag whose value is never read
        switch = " ".join(words).lower()
        if action.nargs == 0 and switch not in (*_YES, *_NO):
            raise ValueError("write true or false")
        return [] if switch in _NO else [flag]
    if len(words) > 1 and action.nargs == "+":
        return [flag, *words]
    if len(words) > 1 and not isinstance(action.default, list):  # a flag that may be repeated starts as a list
        raise ValueError("give one value, not a list")
    return [f"{flag}={word}" for word in words]


def _word(value: object) -> str:
    if isinstance(value, list | dict) or value is None:
        raise ValueError("give text, a number, true or false")
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).lower() if isinstance(value, bool) else str(value).strip()
