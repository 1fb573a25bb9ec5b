"""Reads the file that `--gradio-auth-path` names."""

import re
from pathlib import Path

from loadstone.errors import BadFileError
from loadstone.files import read_text

COMMENT_MARKS = ("#", "//", ";")
_COMMENT = re.compile(rf"(^|,)\s*({'|'.join(COMMENT_MARKS)}).*")  # where a name would start; a password may hold one

Users = tuple[tuple[str, str], ...]  # names and passwords. The first is an administrator


def read_users(path: Path) -> Users:
    """`user:password` pairs, separated by commas or lines."""
    users: dict[str, str] = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        for pair in filter(str.strip, _COMMENT.sub("", line).split(",")):
            user, _, password = (part.strip() for part in pair.partition(":"))
            if not user or not password:
                raise BadFileError(f"Line {number} of {path.name} must be user:password, with no comma in either.")
            if user in users:
                raise BadFileError(f"Line {number} of {path.name} names {user} a second time. Keep one of the two.")
            users[user] = password
    if not users:
        raise BadFileError(f"{path.name} names no users. Write one user:password on each line.")
    return tuple(users.items())
