"""Who is acting. The guard sets it for each request, and it follows that request into the threads that it starts."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from loadstone.errors import ForbiddenError


@dataclass(frozen=True)
class Person:
    name: str  # empty for the key's holder, and for the local user
    is_admin: bool
    is_default_owner: bool = False  # the chats that are there without any sign-in are theirs


OWNER = Person("", is_admin=True, is_default_owner=True)  # whoever runs a command, or the app without a sign-in
SCOPE_KEY = "loadstone.person"  # in a request's ASGI scope
SESSION_KEY = "loadstone.session"  # likewise, if the request came from a browser that has signed in

_acting = ContextVar("acting", default=OWNER)


def acting() -> Person:
    return _acting.get()


@contextmanager
def acting_as(person: Person) -> Iterator[None]:
    before = _acting.set(person)
    try:
        yield
    finally:
        _acting.reset(before)


def require_admin(what: str) -> None:
    if not acting().is_admin:
        raise ForbiddenError(f"Only an administrator can {what}. Ask the person who runs this Loadstone.")
