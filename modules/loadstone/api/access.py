"""Who may come in: which Host, which Origin, and with what credentials."""

import base64
import binascii
import ipaddress
import re
import secrets
import socket
from dataclasses import dataclass
from pathlib import Path

from loadstone.errors import BadFileError, LoadstoneError
from loadstone.files import read_text

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?", re.ASCII)


class ForbiddenError(LoadstoneError):
    status = 403
    code = "forbidden"


class UnauthorizedError(LoadstoneError):
    status = 401
    code = "invalid_api_key"


@dataclass(frozen=True)
class Access:
    listen: bool = False
    hosts: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()
    api_key: str | None = None
    users: tuple[tuple[str, str], ...] = ()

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

    def check_credentials(self, authorization: str) -> None:
        if self.api_key is None and not self.users:
            return
        scheme, _, value = authorization.partition(" ")
        user, password = None, value.strip() if scheme.lower() == "bearer" else ""
        if scheme.lower() == "basic":
            try:
                user, _, password = base64.b64decode(value).decode().partition(":")
            except (binascii.Error, ValueError):
                password = ""
        accepted = [self.api_key, *(known for name, known in self.users if name == user)]
        if not any(known and secrets.compare_digest(known.encode(), password.encode()) for known in accepted):
            raise UnauthorizedError(
                "Sign in first. Send the API key as `Authorization: Bearer KEY`; in a browser, it is the password."
            )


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
