"""Checks credentials against the key and the password file."""

import base64
import math
import secrets
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from starlette.datastructures import Headers

from loadstone.api.access import Access
from loadstone.api.auth.sessions import Sessions
from loadstone.api.auth.throttle import Throttle
from loadstone.errors import BusyError, LoadstoneError
from loadstone.people import Person
from loadstone.units import format_number

KEY_ACCOUNT = ""
_THROTTLES_FOR_UNKNOWN_NAMES = 1024


class UnauthorizedError(LoadstoneError):
    status = 401
    code = "invalid_api_key"


class TooManyGuessesError(BusyError):
    def __init__(self, seconds: float) -> None:
        self.retry_after = math.ceil(seconds)
        super().__init__(f"Too many wrong passwords. Try again in {format_number(self.retry_after, 'second')}.")


class Accounts:
    """Only the event loop calls `check`, so guesses cannot overtake the throttle."""

    def __init__(self, access: Access, data_dir: Path) -> None:
        self.access = access
        self._passwords = dict(access.users) | ({KEY_ACCOUNT: access.api_key} if access.api_key else {})
        self.sessions = Sessions(data_dir / "people" / "sessions.json", self._passwords)
        self._throttles = defaultdict[str | int, Throttle](Throttle)

    @property
    def are_required(self) -> bool:
        return bool(self._passwords)

    def check(self, user: str, password: str, address: str) -> str:
        """The account that these open. The key goes with any name."""
        candidates = [user] if user and self.access.users else []
        if self.access.api_key:
            candidates.append(KEY_ACCOUNT)
        if not password:
            raise UnauthorizedError(f"Sign in first. {self._how_to_sign_in()}")
        waits = {account: self._throttle(account).seconds_to_wait(address) for account in candidates}
        tried = [account for account in candidates if not waits[account]]
        for account in tried:
            if secrets.compare_digest(self._passwords.get(account, "").encode(), password.encode()):
                self._throttle(account).succeeded(address)
                return account
        for account in tried:
            self._throttle(account).failed(address, password)
        if any(waits.values()):
            raise TooManyGuessesError(max(waits.values()))
        raise UnauthorizedError(f"Those credentials are wrong. {self._how_to_sign_in()}")

    def person(self, account: str) -> Person:
        users, default_owner = self.access.users, self.access.default_owner
        if account == KEY_ACCOUNT:
            return Person("", is_admin=True, is_default_owner=default_owner not in dict(users))
        return Person(account, is_admin=account == users[0][0], is_default_owner=account == default_owner)

    def _throttle(self, account: str) -> Throttle:
        # Unknown names are slowed down too, or the wait would tell which names exist.
        return self._throttles[account if account in self._passwords else hash(account) % _THROTTLES_FOR_UNKNOWN_NAMES]

    def _how_to_sign_in(self) -> str:
        ways = ["the API key as `Authorization: Bearer KEY`"] if self.access.api_key else []
        ways += ["your user name and password by HTTP Basic"] if self.access.users else []
        return f"Send {', or '.join(ways)}."


def credentials_in(headers: Headers) -> tuple[str, str]:
    """A user name and a password. Either may be empty."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return "", value.strip()
    if scheme.lower() == "basic":
        with suppress(ValueError):
            user, _, password = base64.b64decode(value).decode().partition(":")
            return user, password
    return "", headers.get("x-api-key", "").strip()  # where Anthropic's clients send the key
