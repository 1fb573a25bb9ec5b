"""Keeps the secrets in a server's settings out of whatever is shown, stored or logged."""

import json
import re
from collections.abc import Collection, Iterator
from itertools import pairwise
from urllib.parse import quote, unquote

from loadstone.mcp_client.config import ServerConfig

HIDDEN = "[hidden]"

_SHORTEST = 4
_SECRET_NAME = re.compile(
    r"(key|token|secret|passw(or)?d|passphrase|credentials?|cookie|authorization|(^|[_-])(pass|pwd|pat|auth))$",
    re.IGNORECASE,
)
_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]*:([^/\s]+)@")
_VALUE_IN_URL = re.compile(r"[?&]([^=&\s]+)=([^&#\s]+)")
_RANDOM_WORD = re.compile(r"[A-Za-z0-9+_]{20,}")
_SCHEME = re.compile(r"^(bearer|basic|token) +", re.IGNORECASE)
_PATH = re.compile(r"[/~]|\.\.?[/\\]|[A-Za-z]:[/\\]")


class Masking:
    def __init__(self, config: ServerConfig) -> None:
        secrets = {*_secrets(config)}
        values = {*config.env.values(), *config.headers.values(), *re.findall(r"://[^/?]*([/?].{8,})", config.url)}
        self._secrets, self._values = _pattern(secrets), _pattern(secrets | values)

    def of_secrets(self, text: str) -> str:
        """For results, which would be spoilt if a folder or a region were hidden for being in `env`."""
        return self._secrets.sub(HIDDEN, text)

    def of_all_values(self, text: str) -> str:
        """For errors, and for what a server prints."""
        return self._values.sub(HIDDEN, text)


def shown_target(config: ServerConfig) -> str:
    """The command line, or the start of the address: the rest of one is often a key."""
    if config.url:
        scheme, separator, rest = config.url.partition("://")
        return scheme + separator + re.split("[/?#]", rest)[0].rpartition("@")[2] if separator else "An address"
    return Masking(config).of_secrets(" ".join([config.command, *config.args]))


def _secrets(config: ServerConfig) -> Iterator[str]:
    """What has a name such as API_KEY, what stands for a password in an address, and what looks random."""
    words = [*config.command.split(), *config.args]
    named = [*config.env.items(), *config.headers.items(), *_VALUE_IN_URL.findall(" ".join([config.url, *words]))]
    named += [(flag, value) for flag, value in pairwise(words) if re.fullmatch(r"--[\w-]+", flag)]
    named += [match.groups() for word in words if (match := re.fullmatch(r"([\w-]+)[=:] *(?!//)(.+)", word))]
    for name, value in named:
        is_plain = value.startswith(("--", "${")) or value.lower() in ("true", "false", "none")
        is_file = _PATH.match(value) and not _RANDOM_WORD.search(value)
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST and not (is_plain or is_file):
            yield _SCHEME.sub("", value)
    for text in (config.url, *words, *config.env.values(), *config.headers.values()):
        yield from _PASSWORD_IN_URL.findall(text)
        for word in () if _PATH.match(text) else _RANDOM_WORD.findall(text):
            if re.search(r"\d", word) and re.search(r"[A-Za-z]", word):
                yield word


def _pattern(texts: Collection[str]) -> re.Pattern[str]:
    """Also as JSON and addresses spell them, and line by line."""
    forms = {
        form.strip()
        for text in texts
        for form in (text, json.dumps(text)[1:-1], quote(text, safe=""), unquote(text), *text.splitlines())
    }
    longest_first = sorted((form for form in forms if len(form) >= _SHORTEST), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
