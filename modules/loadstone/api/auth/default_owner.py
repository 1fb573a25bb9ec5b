"""Who gets the chats that were there before any sign-in."""

from pathlib import Path

from loadstone.api.auth.password_file import COMMENT_MARKS, Users
from loadstone.chat.store.merging import merge_databases
from loadstone.chat.workspaces import main_database, own_database
from loadstone.errors import BadFileError
from loadstone.files import read_object, write_object, writing_to


def settle_default_owner(data_dir: Path, users: Users, has_key: bool) -> str | None:
    """The first user of a server with no key, or None for the key's holder.

    A user is recorded, so that editing the password file gives nobody else their chats.
    """
    recorded = recorded_default_owner(data_dir)
    # A record that names a comment line of the password file names nobody.
    if recorded is not None and not recorded.startswith(COMMENT_MARKS):
        return recorded
    if users and not has_key:
        make_default_owner(data_dir, users[0][0])
        return users[0][0]
    if recorded is not None and has_key:
        _merge_chats(data_dir, "")
        forget_default_owner(data_dir)
    return None


def recorded_default_owner(data_dir: Path) -> str | None:
    record = read_object(path := _path(data_dir), optional=True)
    if record and record.get("version") != 1:
        raise BadFileError(f"{path} was written by a newer Loadstone. Update this one.")
    return str(record.get("user")) if record else None


def make_default_owner(data_dir: Path, user: str) -> None:
    _merge_chats(data_dir, user)
    with writing_to(data_dir, "--data-dir"):
        write_object(_path(data_dir), {"version": 1, "user": user})


def forget_default_owner(data_dir: Path) -> None:
    with writing_to(data_dir, "--data-dir"):
        _path(data_dir).unlink(missing_ok=True)


def _merge_chats(data_dir: Path, user: str) -> None:
    """They may have had chats of their own until now, which must not drop out of sight."""
    with writing_to(data_dir, "--data-dir"):
        merge_databases(own_database(data_dir, user), main_database(data_dir))


def _path(data_dir: Path) -> Path:
    return data_dir / "people" / "heir.json"
