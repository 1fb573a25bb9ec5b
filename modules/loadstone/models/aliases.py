"""Other names for models, for clients whose model names are fixed."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from loadstone.errors import LoadstoneError
from loadstone.settings import Alias

CURRENT = "@current"


def parse_alias(text: str) -> Alias:
    pattern, _, target = (part.strip() for part in text.partition("="))
    if not (pattern and target):
        raise LoadstoneError(f"An alias is PATTERN=NAME or PATTERN={CURRENT}, such as 'gpt-*={CURRENT}', not '{text}'.")
    return Alias(pattern, None if target.lower() == CURRENT else target)


def find_alias(aliases: Sequence[Alias], name: str) -> Alias | None:
    """The first that matches, in any letter case. Only * and ? are special: clients put brackets in names."""
    spellings = name.casefold(), name.casefold().removesuffix(":latest")
    for alias in aliases:
        if any(fnmatchcase(one, alias.pattern.casefold().replace("[", "[[]")) for one in spellings):
            return alias
    return None
