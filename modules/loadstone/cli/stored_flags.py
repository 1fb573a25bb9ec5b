"""The flags that settings.json holds. Any flag of `serve` may stand there, and the command line outranks it."""

import argparse
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from loadstone.cli.common import absolute_path, add_common_flags
from loadstone.cli.settings_file import read_settings_file
from loadstone.errors import BadFileError
from loadstone.settings import home_folder

_NOT_MIRRORED = ("help", "version", "settings", "extensions", "trust_remote_code")  # no file may allow a model's code
_GUARDS = ("api_key", "gradio_auth_path")
_YES, _NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


def settable(parser: argparse.ArgumentParser) -> dict[str, tuple[str, argparse.Action]]:
    """Each flag and its action, by its name in the file."""
    flags = ((flag, action) for action in parser._actions for flag in action.option_strings if flag.startswith("--"))
    return {_name(flag): (flag, action) for flag, action in flags if _name(flag) not in _NOT_MIRRORED}


def fill_from_settings(
    flags: argparse.Namespace, words: list[str], parser: argparse.ArgumentParser, mirrored: set[str]
) -> None:
    """Notes the file as `settings_file`, and its keys that are flags as `mirrored`."""
    file = flags.settings or (flags.data_dir or home_folder() / "data") / "settings.json"
    stored, own = read_settings_file(file, must_exist=bool(flags.settings)), settable(parser)
    flags.settings_file, flags.mirrored = file, [key for key in stored if _name(key) in mirrored]
    if "no_starter" not in own:  # it starts with no model, so a flag such as --model means something else to it
        add_common_flags(common := argparse.ArgumentParser())
        own = {name: one for name, one in own.items() if name in (*settable(common), "cpu")}
    typed = {word.partition("=")[0] for word in words}
    given = {action.dest for flag, action in own.values() if flag in typed}
    _check_guards(stored, [name for name in _GUARDS if name in own and name not in given], file)
    for key in flags.mirrored:
        flag, action = own.get(_name(key), ("", None))
        if action and stored[key] not in (None, "") and (action.dest not in given or action.dest == "limit"):
            try:
                _apply(parser, flag, action, stored[key], file.parent, flags)
            except (argparse.ArgumentError, ValueError) as error:
                why = error.message if isinstance(error, argparse.ArgumentError) else error
                raise BadFileError(f"In {file.name}, {key} is wrong: {why}. It takes what {flag} does.") from None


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


def _apply(
    parser: argparse.ArgumentParser, flag: str, action: argparse.Action, value: Any, folder: Path,
    flags: argparse.Namespace,
) -> None:  # fmt: skip
    values = [f"{name}={_word(one)}" for name, one in value.items()] if isinstance(value, dict) else value
    words = [_word(one) for one in (values if isinstance(values, list) else [values])]
    if action.type in (Path, absolute_path):
        words = [str(folder / Path(word).expanduser()) for word in words]
    if action.nargs == 0 or action.dest.startswith("-"):
        if (switch := " ".join(words).lower()) not in (*_YES, *_NO) and action.nargs == 0:
            raise ValueError("write true or false")
        if switch not in _NO:
            action(parser, flags, [], flag)
    elif action.nargs == "+":
        action(parser, flags, parser._get_values(action, words), flag)
    elif words[1:] and not isinstance(action, argparse._AppendAction):
        raise ValueError("give one value, not a list")
    else:
        earlier = getattr(flags, action.dest) if action.dest == "limit" else []
        for word in words:
            action(parser, flags, parser._get_values(action, [word]), flag)
        if earlier:  # the last of a name stands
            flags.limit = [*flags.limit, *earlier]


def _word(value: object) -> str:
    if isinstance(value, list | dict) or value is None:
        raise ValueError("give text, a number, true or false")
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).lower() if isinstance(value, bool) else str(value).strip()
