"""Checks credentials against the key and the users' passwords."""

import asyncio
import base64
import math
import secrets
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import anyio
from starlette.datastructures import Headers

from loadstone.api.access import Access
from loadstone.api.auth.roster import KEY_ACCOUNT, Roster
from loadstone.api.auth.sessions import Sessions
from loadstone.api.auth.throttle import Throttle
from loadstone.api.auth.user_file import NO_PASSWORD, is_hash_of
from loadstone.errors import BusyError, LoadstoneError
from loadstone.people import Person
from loadstone.units import format_number

_THROTTLES_FOR_UNKNOWN_NAMES = 1024


class UnauthorizedError(LoadstoneError):
    status = 401
    code = "invalid_api_key"


class TooManyGuessesError(BusyError):
    def __init__(self, seconds: float) -> None:
        self.retry_after = math.ceil(seconds)
        super().__init__(f"Too many wrong passwords. Try again in {format_number(self.retry_after, 'second')}.")


class Accounts:
    """Only the event loop calls `verify` and `check`, so guesses cannot overtake the throttle."""

    def __init__(self, access: Access, data_dir: Path) -> None:
        self.access, self.roster = access, Roster(access, data_dir)
        self.sessions = Sessions(data_dir / "people" / "sessions.json", lambda: self.roster.passwords)
        self._throttles = defaultdict[str | int, Throttle](Throttle)
        self._hashing = asyncio.Lock()
        self._matched: dict[str, str] = {}  # the password of each hash, once it has been given. Programs repeat it

    @property
    def are_required(self) -> bool:
        return bool(self.roster.passwords)

    @property
    def names(self) -> list[str]:
        return list(self.roster.users)

    async def verify(self, user: str, password: str, address: str) -> str:
        """As `check`, also for a password of which there is only a hash. That is slow, so it is done on a thread."""
        is_known = any(not wait and self._is_right(one, password) for one, wait in self._waits(user, address).items())
        if is_known or not (user and password and self.roster.hashes):
            return self.check(user, password, address)
        async with self._hashing:
            stored = self.roster.hashes.get(user, NO_PASSWORD)  # or the time would tell which names exist
            may_try = not self._throttle(user).seconds_to_wait(address) and not self._is_right(user, password)
            if may_try and await anyio.to_thread.run_sync(is_hash_of, stored, password):
                self._matched[stored] = password
            return self.check(user, password, address)

    def check(self, user: str, password: str, address: str) -> str:
        """The account that these open. The key goes with any name."""
        if not password:
            raise UnauthorizedError(f"Sign in first. {self._how_to_sign_in()}")
        waits = self._waits(user, address)
        tried = [account for account, wait in waits.items() if not wait]
        for account in tried:
            if self._is_right(account, password):
                self._throttle(account).succeeded(address)
                return account
        for account in tried:
            self._throttle(account).failed(address, password)
        if any(waits.values()):
            raise TooManyGuessesError(max(waits.values()))
        raise UnauthorizedError(f"Those credentials are wrong. {self._how_to_sign_in()}")

    def person(self, account: str) -> Person:
        return self.roster.person(account)

    def _waits(self, user: str, address: str) -> dict[str, float]:
        """By each account that may be meant."""
        candidates = [user] if user and self.roster.users else []
        if self.access.api_key:
            candidates.append(KEY_ACCOUNT)
        return {account: self._throttle(account).seconds_to_wait(address) for account in candidates}

    def _is_right(self, account: str, password: str) -> bool:
        right = self.roster.plain.get(account) or self._matched.get(self.roster.hashes.get(account, ""), "")
        return secrets.compare_digest(right.encode(), password.encode()) and bool(right)

    def _throttle(self, account: str) -> Throttle:
        # Unknown names are slowed down too, or the wait would tell which names exist.
        is_known = account in self.roster.passwords
        return self._throttles[account if is_known else hash(account) % _THROTTLES_FOR_UNKNOWN_NAMES]

    def _how_to_sign_in(self) -> str:
        if not self.roster.users:
            return "Send the API key as `Authorization: Bearer KEY`."
        return (
            "Send an API key as `Authorization: Bearer KEY`, or your user name and password by HTTP Basic. "
            "You can make a key in the Settings tab."
        )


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
