"""The commands' argument parser, and the flags that are made from options."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from loadstone.options import Option

AddFlag = Callable[..., argparse.Action]  # the `add_argument` of a parser, or of a group


class Parser(argparse.ArgumentParser):
    """Keeps a second copy of the flags that the settings file may hold, with which that file's values are parsed."""

    def __init__(self, **settings: Any) -> None:
        # An abbreviation would break as soon as a later flag shared it.
        super().__init__(**settings, allow_abbrev=False)
        self.settable: dict[str, argparse.Action] = {}  # by each of its spellings
        self.file_parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)

    def settable_group(self, title: str | None = None, description: str | None = None) -> AddFlag:
        """An `add_argument` for flags that the settings file may hold. With a title, `--help` gives them a heading."""
        group = self.add_argument_group(title, description) if title else self

        def add(*names: str, **kind: Any) -> argparse.Action:
            self.settable |= dict.fromkeys(names, self.file_parser.add_argument(*names, **kind))
            return group.add_argument(*names, **kind)

        return add


class _Several(argparse.Action):
    """One value or more. A last word that is no value is the `name`, as in `--vectors 8 pirate`."""

    def __init__(self, *names: Any, convert: Callable[[str], object], listed: Sequence[str], **kind: Any) -> None:
        super().__init__(*names, **kind)
        self._convert, self._listed = convert, listed

    def __call__(
        self, parser: argparse.ArgumentParser, flags: argparse.Namespace, words: Any, _: object = None
    ) -> None:
        values = []
        for number, word in enumerate(words, 1):
            try:
                value = self._convert(word)
                if self._listed and value not in self._listed:
                    raise ValueError
                values.append(value)
            except ValueError:
                if flags.name or not values or number < len(words):
                    raise argparse.ArgumentError(self, f"invalid value: {word!r}") from None
                flags.name = word
        setattr(flags, self.dest, values or [self.const])


def add_option_flags(add: AddFlag, options: Sequence[Option], *, lists: bool = False) -> None:
    """With `lists`, a flag that takes a number or a choice takes several."""
    for option in options:
        names = ["--" + option.name.replace("_", "-")]
        if option.name == "wbits":
            names.append("--gptq-bits")  # its name in early 2023
        kind = _list_of(option) if lists and (option.bounds or option.choices) else _kind_of(option)
        add(*names, **kind, help=f"{option.label}. {option.help}")


def given(flags: argparse.Namespace, options: Sequence[Option]) -> dict[str, Any]:
    """The values of those options whose flags were given."""
    return {option.name: value for option in options if (value := getattr(flags, option.name)) is not None}


def _kind_of(option: Option) -> dict[str, Any]:
    if {"on", "off"} <= {*option.choices}:
        return {"type": _switch, "choices": option.choices, "nargs": "?", "const": "on"}
    if option.choices:
        return {"type": partial(_as_listed, option.choices), "choices": option.choices}
    if option.bounds:
        return {"type": float if option.is_fractional else int, "metavar": "N"}
    return {"nargs": "+", "metavar": "N"} if option.takes_words else {"metavar": "TEXT"}


def _list_of(option: Option) -> dict[str, Any]:
    single = _kind_of(option)
    metavar = single.get("metavar") or f"{{{','.join(option.choices)}}}"
    bare = {"nargs": "*", "const": single["const"]} if "const" in single else {"nargs": "+"}  # a switch needs no word
    return {"action": _Several, "convert": single["type"], "listed": option.choices, "metavar": metavar, **bare}


def _as_listed(choices: Sequence[str], text: str) -> str:
    return next((choice for choice in choices if choice.lower() == text.strip().lower()), text)


def _switch(text: str) -> str:
    word = text.lower()
    if word in ("yes", "true", "t", "y", "1"):
        return "on"
    return "off" if word in ("no", "false", "f", "n", "0") else word
