"""What the Settings page does to accounts."""

from typing import Annotated

import anyio
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, StringConstraints

from loadstone.api.auth.accounts import Accounts, UnauthorizedError
from loadstone.api.auth.sign_in import address_of, begin_session
from loadstone.errors import LoadstoneError
from loadstone.people import acting
from loadstone.shared import SharedState

_Text = Annotated[str, StringConstraints(strip_whitespace=True)]


class _Change(BaseModel):
    name: _Text
    password: _Text = ""
    current: _Text = ""  # the password so far, of someone who changes their own
    is_admin: bool = False
    is_returning: bool = False


def user_routes(accounts: Accounts, shared: SharedState) -> APIRouter:
    router, roster = APIRouter(prefix="/ui/users", include_in_schema=False), accounts.roster

    @router.post("/add")
    def add(change: _Change, request: Request, response: Response) -> dict[str, str]:
        was_open = not accounts.are_required
        roster.add(change.name, change.password, is_admin=change.is_admin, is_returning=change.is_returning)
        if was_open:
            begin_session(accounts, change.name, request, response)
        return {}

    def keep_own_records() -> None:
        """With no sign-in, only the shared ones are seen."""
        for records in (shared.presets, shared.characters):
            for key in records.own_keys() & records.all().keys():
                records.share(key, True)

    @router.post("/remove")
    def remove(change: _Change) -> dict[str, str]:
        roster.remove(change.name, before_opening_up=keep_own_records)
        shared.workspaces.close_of(change.name)
        shared.prefix_folders.erase_owner(change.name)
        return {}

    @router.post("/role")
    def set_role(change: _Change) -> dict[str, str]:
        roster.set_role(change.name, is_admin=change.is_admin)
        return {}

    @router.post("/password")
    async def set_password(change: _Change, request: Request, response: Response) -> dict[str, str]:
        if is_own := change.name == acting().name:
            try:
                await accounts.verify(change.name, change.current, address_of(request))
            except UnauthorizedError:  # on a 401, the page would leave for the sign-in
                raise LoadstoneError("The current password is wrong.") from None

        def change_it() -> None:
            roster.set_password(change.name, change.password)
            if is_own:
                begin_session(accounts, change.name, request, response)

        await anyio.to_thread.run_sync(change_it)
        return {"said": f"The password of {change.name} is changed."}

    @router.post("/key")
    def new_key() -> dict[str, str]:
        return {"key": roster.new_key()}

    @router.post("/no-key")
    def drop_key() -> dict[str, str]:
        roster.drop_key()
        return {}

    return router
