"""Who may come in: which Host, which Origin, and with what credentials."""

import base64
import binascii
import ipaddress
import re
import secrets
import socket
from dataclasses import dataclass
from pathlib import Path

from loadstone.errors import BadFileError, ForbiddenError, LoadstoneError
from loadstone.files import read_object, read_text, write_object, writing_to
from loadstone.people import OWNER, Person

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?", re.ASCII)


class UnauthorizedError(LoadstoneError):
    status = 401
    code = "invalid_api_key"


@dataclass(frozen=True)
class Access:
    listen: bool = False
    hosts: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()
    api_key: str | None = None
    users: tuple[tuple[str, str], ...] = ()  # the first is an administrator
    heir: str | None = None  # the user who has the chats from before there was a sign-in, if not the key's holder

    def check_host(self, host: str) -> None:
        """Stops DNS rebinding: a page that points its own name at this machine still sends that name."""
        match = _HOST.fullmatch(host.lower())
        name = (match[1] or match[2]).rstrip(".") if match else ""
        own = socket.gethostname().lower()
        if name in ("localhost", *self.hosts) or (self.listen and name in (own, f"{own}.local")):
            return
        try:
            if ipaddress.ip_address(name).is_loopback or self.listen:
                return
        except ValueError:
            pass
        raise ForbiddenError(f"The Host '{host}' is not allowed. Start Loadstone with --allow-host NAME to allow it.")

    def check_origin(self, origin: str | None, host: str) -> None:
        own = (f"http://{host.lower()}", f"https://{host.lower()}")
        if origin is not None and origin.lower() not in (*own, *self.origins):
            raise ForbiddenError(
                f"The Origin '{origin}' is not allowed. Start Loadstone with --allow-origin ORIGIN to allow it."
            )

    def identify(self, authorization: str) -> Person:
        if self.api_key is None and not self.users:
            return OWNER
        scheme, _, value = authorization.partition(" ")
        user, password = None, value.strip() if scheme.lower() == "bearer" else ""
        if scheme.lower() == "basic":
            try:
                user, _, password = base64.b64decode(value).decode().partition(":")
            except (binascii.Error, ValueError):
                password = ""
        for name, known in self.users:
            if secrets.compare_digest(known.encode(), password.encode()) and name == user:
                return Person(name, is_admin=name == self.users[0][0], has_main_desk=name == self.heir)
        if self.api_key and secrets.compare_digest(self.api_key.encode(), password.encode()):
            return Person("", is_admin=True, has_main_desk=all(name != self.heir for name, _ in self.users))
        raise UnauthorizedError(
            "Sign in first. Send the API key as `Authorization: Bearer KEY`; in a browser, it is the password."
        )


def heir_of(data_dir: Path, users: tuple[tuple[str, str], ...], has_key: bool) -> str | None:
    """The first user of a server with no key. It is noted, so that editing the file gives nobody their chats."""
    if record := read_object(path := data_dir / "people" / "heir.json", optional=True):
        if record.get("version") != 1:
            raise BadFileError(f"{path} was written by a newer Loadstone. Update this one.")
        return str(record.get("user"))
    if has_key or not users:
        return None
    with writing_to(data_dir, "--data-dir"):
        write_object(path, {"version": 1, "user": users[0][0]})
    return users[0][0]


def read_users(path: Path) -> tuple[tuple[str, str], ...]:
    """`user:password` pairs, separated by commas or lines."""
    users = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        for pair in filter(str.strip, line.split(",")):
            user, _, password = (part.strip() for part in pair.partition(":"))
            if not user or not password:
                raise BadFileError(f"Line {number} of {path.name} must be user:password, with no comma in either.")
            users.append((user, password))
    if not users:
        raise BadFileError(f"{path.name} names no users. Write one user:password on each line.")
    return tuple(users)
