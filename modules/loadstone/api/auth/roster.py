"""Who has an account, and the changes that are made to that in the page."""

import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from loadstone.api.access import Access
from loadstone.api.auth.default_owner import forget_default_owner, make_default_owner
from loadstone.api.auth.password_file import COMMENT_MARKS
from loadstone.api.auth.user_file import AddedUser, UserFile, hashed, key_proof, read_user_file, write_user_file
from loadstone.chat.workspaces import own_database
from loadstone.errors import LoadstoneError, NotFoundError
from loadstone.people import Person, acting, require_admin

KEY_ACCOUNT = ""
KEY_PREFIX = "loadstone-"
SHORTEST_PASSWORD = 8
_LONGEST_PASSWORD, _LONGEST_NAME = 256, 64


@dataclass(frozen=True)
class User:
    name: str
    is_admin: bool
    is_added: bool  # in the page. The others are the password file's, which is never written
    has_key: bool


class FormerUserError(LoadstoneError):
    """The page puts it as a question."""

    status = 409
    code = "former_user"


class Roster:
    """A change takes effect once it is on the disk. None leaves the server without an administrator."""

    def __init__(self, access: Access, data_dir: Path) -> None:
        self._access, self._data_dir, self._default_owner = access, data_dir, access.default_owner
        self._changing = threading.Lock()
        self._adopt(read_user_file(data_dir))

    def person(self, account: str) -> Person:
        users = self.users
        if account == KEY_ACCOUNT:
            return Person("", is_admin=True, is_default_owner=self._default_owner not in users)
        is_admin = account in users and users[account].is_admin  # they may have been removed this very moment
        return Person(account, is_admin=is_admin, is_default_owner=account == self._default_owner)

    def holder_of(self, key: str) -> str | None:
        """The user whose own API key this is."""
        passwords = self.passwords
        for name, proof in self._file.keys.items() if key.startswith(KEY_PREFIX) else ():
            if name in passwords and secrets.compare_digest(proof.encode(), key_proof(key, passwords[name]).encode()):
                return name
        return None

    def add(self, name: str, password: str, *, is_admin: bool, is_returning: bool = False) -> None:
        """With no sign-in so far, this is whoever has been using the app: an administrator, who keeps the chats.

        A name that has been used before gives all that was left under it, so it needs `is_returning`.
        """
        require_admin("add a user")
        _check_name(name)
        password = _checked_hash(password)
        with self._changing:
            if taken := next((one for one in self.users if one.casefold() == name.casefold()), None):
                raise LoadstoneError(f"There is a user named {taken} already.")
            is_first = not self.passwords
            has_chats = own_database(self._data_dir, name).exists() or (name == self._default_owner and not is_first)
            if has_chats and not is_returning:
                raise FormerUserError(
                    f"There has been a user named {name}, whose chats are still here. Whoever has that name gets them."
                )
            if is_first:
                make_default_owner(self._data_dir, name)
                self._default_owner = name
            self._put(name, AddedUser(password, is_admin or is_first))

    def remove(self, name: str, before_opening_up: Callable[[], None] = lambda: None) -> None:
        """Their chats stay, for a user of that name. With the only user, the sign-in goes."""
        require_admin("remove a user")
        with self._changing:
            self._added(name)
            if is_only := self.passwords.keys() == {name}:
                self._check_can_open_up(name)
                before_opening_up()
            else:
                self._check_other_admin(name)
            self._put(name, None)
            if is_only:
                forget_default_owner(self._data_dir)

    def set_role(self, name: str, *, is_admin: bool) -> None:
        require_admin("change a user's role")
        with self._changing:
            user = replace(self._added(name), is_admin=is_admin)
            if not is_admin:
                self._check_other_admin(name)
            self._save(replace(self._file, users=self._file.users | {name: user}))

    def set_password(self, name: str, password: str) -> None:
        """It ends their sessions and their key."""
        if name != acting().name:
            require_admin("change another user's password")
        password = _checked_hash(password)
        with self._changing:
            self._put(name, replace(self._added(name), password=password))

    def new_key(self) -> str:
        """For the person who is acting, in the place of any that they had."""
        name, key = acting().name, KEY_PREFIX + secrets.token_urlsafe(32)
        with self._changing:
            if name not in self.users:
                raise LoadstoneError("A key belongs to a user. Sign in as one.")
            self._save(replace(self._file, keys=self._file.keys | {name: key_proof(key, self.passwords[name])}))
        return key

    def drop_key(self) -> None:
        with self._changing:
            self._save(replace(self._file, keys=self._keys_but(acting().name)))

    def is_only_admin(self, name: str) -> bool:
        return not (self._access.api_key or any(one.is_admin and one.name != name for one in self.users.values()))

    @property
    def can_open_up(self) -> bool:
        """Whether it could do without a sign-in."""
        return not (self._access.listen or self._access.hosts)

    def _added(self, name: str) -> AddedUser:
        if name not in self.users:
            raise NotFoundError("There is no such user. Another administrator may have removed them.")
        if not self.users[name].is_added:
            raise LoadstoneError(f"{name} is in the password file. Change it there, and start Loadstone again.")
        return self._file.users[name]

    def _check_can_open_up(self, name: str) -> None:
        if not self.can_open_up:
            raise LoadstoneError(
                "Other machines can reach this Loadstone, so its only user stays. Add another administrator first."
            )
        if (owner := self._default_owner) != name:
            raise LoadstoneError(
                f"With no sign-in, the page would show the chats of {owner}, and not yours. Add {owner} again as an "
                "administrator, who can then remove you and turn it off."
            )

    def _check_other_admin(self, name: str) -> None:
        if self.is_only_admin(name):
            raise LoadstoneError(f"{name} is the only administrator. Make another user one first.")

    def _keys_but(self, name: str) -> dict[str, str]:
        return {one: proof for one, proof in self._file.keys.items() if one != name}

    def _put(self, name: str, user: AddedUser | None) -> None:
        users = {one: it for one, it in (self._file.users | {name: user}).items() if it}
        self._save(UserFile(users, self._keys_but(name)))

    def _save(self, content: UserFile) -> None:
        write_user_file(self._data_dir, content)
        self._adopt(content)

    def _adopt(self, content: UserFile) -> None:
        """Each table is replaced whole, as requests read them with no lock. The password file outranks ours."""
        listed, key = dict(self._access.users), self._access.api_key
        added = {name: user for name, user in content.users.items() if name not in listed}
        users = [User(name, at == 0, False, name in content.keys) for at, name in enumerate(listed)]
        users += [User(name, user.is_admin, True, name in content.keys) for name, user in added.items()]
        self._file, self.users = content, {user.name: user for user in users}
        self.hashes = {name: user.password for name, user in added.items()}
        self.plain = listed | ({KEY_ACCOUNT: key} if key else {})
        self.passwords = self.plain | self.hashes  # of every account, in whichever form


def _check_name(name: str) -> None:
    # HTTP Basic ends a name at its colon.
    if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()) or ":" in name or name.startswith(COMMENT_MARKS):
        raise LoadstoneError(
            f"A user name has 1 to {_LONGEST_NAME} characters and no colon, and does not start with #, // or ;."
        )


def _checked_hash(password: str) -> str:
    password = password.strip()  # as the sign-in page does
    if not (SHORTEST_PASSWORD <= len(password) <= _LONGEST_PASSWORD and password.isprintable()):
        raise LoadstoneError(f"A password has {SHORTEST_PASSWORD} to {_LONGEST_PASSWORD} printable characters.")
    return hashed(password)
