"""Who may come in: which Host, which Origin, and which accounts there are."""

import ipaddress
import re
import socket
from dataclasses import dataclass

from loadstone.api.auth.password_file import Users
from loadstone.errors import ForbiddenError

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?", re.ASCII)


@dataclass(frozen=True)
class Access:
    listen: bool = False
    hosts: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()
    api_key: str | None = None
    users: Users = ()
    default_owner: str | None = None  # has the chats from before there was a sign-in. None: the key's holder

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
