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
    record = read_object(path := data_dir / "people" / "heir.json", optional=True)
    if record and record.get("version") != 1:
        raise BadFileError(f"{path} was written by a newer Loadstone. Update this one.")
    # A record that names a comment line of the password file names nobody.
    if record and not str(record.get("user")).startswith(COMMENT_MARKS):
        return str(record.get("user"))
    default_owner = None if has_key or not users else users[0][0]
    if default_owner is None and not (record and has_key):
        return None
    with writing_to(data_dir, "--data-dir"):
        # They may have had chats of their own until now, which must not drop out of sight.
        merge_databases(own_database(data_dir, default_owner or ""), main_database(data_dir))
        if default_owner is None:
            path.unlink()
        else:
            write_object(path, {"version": 1, "user": default_owner})
    return default_owner
