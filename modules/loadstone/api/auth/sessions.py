"""Browser sessions. They are stored, so that a restart signs nobody out."""

import hashlib
import hmac
import logging
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from loadstone.errors import BadFileError
from loadstone.files import read_object, write_object, writing_to

log = logging.getLogger(__name__)

SESSION_SECONDS = 30 * 24 * 3600
_VERSION = 1
_MOST_PER_ACCOUNT = 100


class _Session(BaseModel):
    account: str
    proof: str  # the password, signed with the cookie. The file alone tells neither, and a new password ends it
    expires: float


_SESSIONS = TypeAdapter(dict[str, _Session])


class Sessions:
    """`passwords` gives them by account, as they are now. A session is known by a token that only its browser has."""

    def __init__(self, path: Path, passwords: Callable[[], Mapping[str, str]]) -> None:
        self._path, self._passwords = path, passwords
        self._writing = threading.Lock()
        self._sessions = _read(path) if passwords() else {}  # by the token's hash, oldest first

    def begin(self, account: str) -> str:
        token, now = secrets.token_urlsafe(32), time.time()
        session = _Session(account=account, proof=self._proof(token, account), expires=now + SESSION_SECONDS)
        with self._writing:
            kept = {key: one for key, one in self._sessions.items() if one.expires > now} | {_hash(token): session}
            for key in [key for key, one in kept.items() if one.account == account][:-_MOST_PER_ACCOUNT]:
                del kept[key]
            self._store(kept)
        return token

    def account_of(self, token: str) -> str | None:
        session = self._sessions.get(_hash(token))
        if session is None or session.expires <= time.time() or session.account not in self._passwords():
            return None
        return session.account if hmac.compare_digest(session.proof, self._proof(token, session.account)) else None

    def end(self, token: str) -> None:
        with self._writing:
            if _hash(token) in self._sessions:
                self._store({key: one for key, one in self._sessions.items() if key != _hash(token)})

    def _proof(self, token: str, account: str) -> str:
        return hmac.new(token.encode(), self._passwords().get(account, "").encode(), "sha256").hexdigest()

    def _store(self, sessions: dict[str, _Session]) -> None:
        self._sessions = sessions
        with writing_to(self._path.parent, "--data-dir"):
            write_object(self._path, {"version": _VERSION, "sessions": _SESSIONS.dump_python(sessions)})


def _hash(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def _read(path: Path) -> dict[str, _Session]:
    try:
        stored = read_object(path, optional=True)
        if stored.get("version", _VERSION) == _VERSION:
            return _SESSIONS.validate_python(stored.get("sessions", {}))
    except (BadFileError, ValidationError):
        log.warning("%s is damaged, so everyone has to sign in again.", path)
        return {}
    raise BadFileError(f"{path} was written by a newer Loadstone. Update this one, or delete that file.")
