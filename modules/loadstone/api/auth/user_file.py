"""The users that administrators have added in the page, and people's own API keys. No secret is stored as it is."""

import hashlib
import hmac
import secrets
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import StringConstraints

from loadstone.files import read_record, write_object, writing_to

_VERSION = 1
_COST = {"n": 2**14, "r": 8, "p": 5}  # of scrypt, in this version: 16 MiB
NO_PASSWORD = f"{'0' * 32}:{'0' * 64}"  # takes as long to check as a real one


@dataclass(frozen=True)
class AddedUser:
    password: Annotated[str, StringConstraints(pattern="^[0-9a-f]{32}:[0-9a-f]{64}$")]  # a salt, and the hash
    is_admin: bool


@dataclass(frozen=True)
class UserFile:
    users: dict[str, AddedUser] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)  # by user: `key_proof`


def read_user_file(data_dir: Path) -> UserFile:
    """A damaged one stops the server, which would otherwise start with no sign-in."""
    if not (path := _path(data_dir)).exists():
        return UserFile()
    return read_record(path, UserFile, _VERSION, "Update this one, or delete that file and add the users again.")


def write_user_file(data_dir: Path, content: UserFile) -> None:
    with writing_to(data_dir, "--data-dir"):
        write_object(_path(data_dir), {"version": _VERSION, **asdict(content)})


def hashed(password: str, salt: str = "") -> str:
    salt = salt or secrets.token_hex(16)
    return f"{salt}:{hashlib.scrypt(password.encode(), salt=bytes.fromhex(salt), dklen=32, **_COST).hex()}"


def is_hash_of(stored: str, password: str) -> bool:
    return hmac.compare_digest(stored, hashed(password, stored.partition(":")[0]))


def key_proof(key: str, password: str) -> str:
    """As with a session, it tells neither of the two, and a new password ends the key."""
    return hmac.new(key.encode(), password.encode(), "sha256").hexdigest()


def _path(data_dir: Path) -> Path:
    return data_dir / "people" / "users.json"
