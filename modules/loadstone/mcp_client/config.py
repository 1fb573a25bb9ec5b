"""The `mcpServers` JSON, as Claude Desktop, Cursor, LM Studio and their like write it.

No message here quotes a value, since any of them may be a secret.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from loadstone.errors import BadFileError, LoadstoneError
from loadstone.files import lowered, whole_text, without_fence
from loadstone.people import Person

EVERYONE = "everyone"
Users = Literal["everyone"] | tuple[str, ...]  # beside the administrators
Transport = Literal["stdio", "http", "sse"]

_EXAMPLE = '{"mcpServers": {"time": {"command": "uvx", "args": ["mcp-server-time"]}}}'
_LONGEST_NAME = 80
_URL_KEYS = ("url", "serverurl", "httpurl")
_TRANSPORTS: dict[str, Transport] = {"stdio": "stdio", "http": "http", "streamablehttp": "http", "sse": "sse"}
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+:[ -~]*", re.ASCII)
_VARIABLE = re.compile(r"\$\{([^{}]+)\}")
_MILLISECONDS_FROM = 1000  # LM Studio gives a timeout in milliseconds, and Cline in seconds


@dataclass(frozen=True, repr=False)
class ServerConfig:
    name: str
    transport: Transport
    command: str = ""
    args: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str = ""
    url: str = ""
    headers: Mapping[str, str] = field(default_factory=dict)
    seconds: float | None = None
    # What a change to these alters is not the running server.
    users: Users = field(default=(), compare=False)
    disabled: bool = field(default=False, compare=False)
    unused: tuple[str, ...] = field(default=(), compare=False)  # the keys that mean nothing here

    @property
    def acts_on_this_machine(self) -> bool:
        """It runs a command, or could send Loadstone's environment elsewhere."""
        return bool(self.command) or any(map(_VARIABLE.search, (self.url, *self.headers.values())))

    @property
    def identity(self) -> str:
        """It stays when a key is renewed, and changes when the name comes to mean another server."""
        return hashlib.sha256(json.dumps([self.command, self.args, self.cwd, self.url]).encode()).hexdigest()

    def admits(self, person: Person) -> bool:
        return not self.disabled and (person.is_admin or self.users == EVERYONE or person.name in self.users)

    def filled_in(self) -> Self:
        """With `${env:NAME}`, `${userHome}` and the like replaced. Raises if one has no value."""

        def value_of(match: re.Match[str]) -> str:
            name, known = match[1], {"userHome": str(Path.home()), "pathSeparator": os.sep, "/": os.sep}
            if name in known:
                return known[name]
            if name not in self.env and (value := os.environ.get(name.removeprefix("env:"))) is not None:
                return value
            if name.startswith("env:"):
                raise LoadstoneError(f"Its settings need the variable {name[4:]}. Start Loadstone with that set.")
            if name.startswith(("input:", "workspaceFolder")):
                raise LoadstoneError(f"Its settings have {match[0]}, which only an editor knows. Write the value out.")
            return match[0]  # the server's own command may fill it in

        def fill(text: str) -> str:
            return _VARIABLE.sub(value_of, text)

        # A variable may be handed on under its own name.
        env = {key: os.environ.get(key, text) if text == f"${{{key}}}" else text for key, text in self.env.items()}
        return replace(
            self,
            command=fill(self.command),
            args=tuple(map(fill, self.args)),
            cwd=fill(self.cwd),
            url=fill(self.url),
            env={key: fill(text) for key, text in env.items()},
            headers={key: fill(text) for key, text in self.headers.items()},
        )


def pasted_servers(text: str) -> dict[str, Any]:
    """The entries by name, from a whole file or from the part of one that a README shows."""
    body = without_fence(text.lstrip("\ufeff")).strip().removesuffix(",")
    try:
        value = json.loads(f"{{{body}}}" if body.startswith('"') else body, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        where = f"{error.msg}, in line {error.lineno}"
        raise BadFileError(f"That is not valid JSON ({where}). It should look like {_EXAMPLE}.") from None
    except (ValueError, RecursionError):
        value = None
    keys = lowered(value) if isinstance(value, dict) else {}
    if any(isinstance(keys.get(key), str) for key in ("command", *_URL_KEYS)):
        raise BadFileError(f"The server needs a name. Write it like {_EXAMPLE}.")
    if not (isinstance(servers := keys.get("mcpservers", keys.get("servers", value)), dict) and servers):
        raise BadFileError(f"There is no server in that. It should look like {_EXAMPLE}.")
    return servers


def read_servers(entries: object, where: str) -> dict[str, ServerConfig]:
    if not isinstance(entries, Mapping):
        raise BadFileError(f"In {where}, the servers must be written like {_EXAMPLE}.")
    servers = {}
    for written, entry in entries.items():
        name = whole_text(written).strip()
        if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()) or name in servers:
            raise BadFileError(f"In {where}, each server needs a name of its own, of up to {_LONGEST_NAME} letters.")
        try:
            servers[name] = _server(name, entry)
        except ValueError as error:
            raise BadFileError(f"In {where}, the server {name} is wrong: {error}.") from None
    return servers


def read_users(value: object) -> Users:
    names = value.split(",") if isinstance(value, str) else value or []
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ValueError(f'users must be "{EVERYONE}", or a list of names')
    if isinstance(value, str) and value.strip().lower() == EVERYONE:
        return "everyone"
    return tuple(dict.fromkeys(name.strip() for name in names if name.strip()))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise BadFileError("That has the same name twice in one pair of brackets. Rename one, or take it out.")
    return found


def _server(name: str, entry: object) -> ServerConfig:
    if not isinstance(entry, dict):
        raise ValueError('give it a "command" or a "url", in curly brackets')
    left = {key: value for key, value in lowered(entry).items() if value is not None}
    command = _text(left.pop("command", ""), "command").strip()
    url = next((_text(left.pop(key), key).strip() for key in _URL_KEYS if key in left), "")
    if bool(command) == bool(url):
        raise ValueError('give it either a "command" or a "url"')
    named = _text(left.pop("type" if "type" in left else "transport", ""), "type")
    usual = "stdio" if command else "sse" if url.partition("?")[0].rstrip("/").endswith("/sse") else "http"
    transport = _TRANSPORTS.get(re.sub(r"[\W_]", "", named.lower()) or usual)
    if transport is None or (transport == "stdio") != bool(command):
        raise ValueError('its type must be "stdio" for a command, and "http" or "sse" for a url')
    if not isinstance(disabled := left.pop("disabled", False), bool):
        raise ValueError("disabled must be true or false")
    seconds, users = _seconds(left.pop("timeout", None)), read_users(left.pop("users", None))
    server = ServerConfig(name, transport, command, url=url, seconds=seconds, users=users, disabled=disabled)
    server = _with_command(server, left) if command else _with_address(server, left)
    return replace(server, unused=tuple(key for key in entry if left.get(key.strip().lower()) not in (None, [], {})))


def _with_command(server: ServerConfig, left: dict[str, Any]) -> ServerConfig:
    if not isinstance(args := left.pop("args", []), list):
        raise ValueError('args must be a list, such as ["-y", "NAME"]')
    env = _texts(left.pop("env", {}), "env")
    if any("=" in name or not name for name in env):
        raise ValueError("a name in env is empty, or has = in it")
    cwd = _text(left.pop("cwd", ""), "cwd")
    return replace(server, args=tuple(_text(one, "each of args") for one in args), env=env, cwd=cwd)


def _with_address(server: ServerConfig, left: dict[str, Any]) -> ServerConfig:
    try:
        parts = urlsplit(_VARIABLE.sub("1", server.url))
        is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_usable = False
    if not ((is_usable or _VARIABLE.match(server.url)) and server.url.isprintable()):
        raise ValueError("its url should look like https://example.com/mcp")
    headers = {name.strip(): text.strip() for name, text in _texts(left.pop("headers", {}), "headers").items()}
    if not all(_HEADER.fullmatch(f"{name}:{text}") for name, text in headers.items()):
        raise ValueError("each of its headers must be one line of ASCII text")
    return replace(server, headers=headers)


def _seconds(value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e12:
        raise ValueError("timeout must be a number over 0")
    return value / 1000 if value >= _MILLISECONDS_FROM else value


def _text(value: object, what: str) -> str:
    if not isinstance(value, str | int | float) or "\0" in str(value):
        raise ValueError(f"{what} must be text")
    return whole_text(value) if isinstance(value, str) else json.dumps(value)


def _texts(values: object, what: str) -> dict[str, str]:
    if not isinstance(values, dict):
        raise ValueError(f'{what} must be written like {{"NAME": "value"}}')
    return {_text(name, what): _text(value, f"each value in {what}") for name, value in values.items()}
