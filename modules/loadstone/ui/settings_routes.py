"""The Settings tab's side of the server. Each part of it asks for its own HTML when it is shown, and after a change."""

from typing import TYPE_CHECKING, Annotated

from fastapi import APIRouter, Header
from pydantic import BaseModel, Field
from starlette.responses import HTMLResponse

from loadstone.errors import LoadstoneError, NotFoundError
from loadstone.models.selection import CURRENT
from loadstone.people import acting, require_admin
from loadstone.shared import SharedState
from loadstone.ui.fragments import fragment
from loadstone.ui.snippets import snippets

if TYPE_CHECKING:
    from loadstone.api.auth.accounts import Accounts

_IDLE_CHOICES = (0, 60, 300, 600, 1800, 3600, 4 * 3600, 24 * 3600)
_KEY_TO_FILL_IN = "YOUR_KEY"


class _Folder(BaseModel):
    path: str


class _Alias(BaseModel):
    pattern: str
    target: str = CURRENT


class _Idle(BaseModel):
    seconds: Annotated[float, Field(ge=0, le=10**9)]


def settings_routes(shared: SharedState, accounts: "Accounts") -> APIRouter:
    router = APIRouter(prefix="/ui/settings", default_response_class=HTMLResponse)
    settings, preferences, folders = shared.settings, shared.preferences, shared.model_folders

    @router.get("/connect")
    def connect(address: str, model: str = "", client: str = "", user_agent: Annotated[str, Header()] = "") -> str:
        """`address` is the browser's, which knows it even through a proxy."""
        current = [one.name for one in [shared.selection.current] if one]
        names = [*dict.fromkeys([*shared.selection.choosable(), *current])]
        model = next((name for name in (model, *current, *names) if name in names), "MODEL")
        key = _KEY_TO_FILL_IN if accounts.are_required else "unused"
        clients = snippets(address, model, key, on_windows="Windows" in user_agent)
        return fragment(
            "settings.connect", address=address, names=names, model=model, clients=clients, person=acting(),
            client=client if client in clients else next(iter(clients)), key=key if accounts.are_required else None,
            is_local=accounts.roster.can_open_up,
        )  # fmt: skip

    @router.get("/account")
    def account() -> str:
        user = accounts.roster.users.get(acting().name)
        return fragment("settings.account", user=user) if user else ""

    @router.get("/{part}")
    def for_administrators(part: str) -> str:
        """For anyone else they are empty, and not refused: the page asks before it knows who is looking."""
        if not acting().is_admin:
            return ""
        match part:
            case "folders":
                return fragment("settings.folders", used=folders.in_use(), offered=folders.offered(), settings=settings)
            case "offers":
                offered = [one for one in folders.offered() if one.path not in preferences.saved.declined_dirs]
                return fragment("settings.offers", offered=offered)
            case "aliases":
                names = shared.selection.choosable()
                rows = [(one, not one.target or bool(shared.catalog.find(one.target))) for one in preferences.aliases]
                return fragment("settings.aliases", rows=rows, names=names, current=CURRENT, settings=settings)
            case "idle":
                seconds = preferences.idle_seconds or 0
                choices = {one: _in_words(one) for one in sorted({*_IDLE_CHOICES, seconds})}
                return fragment("settings.idle", seconds=seconds, choices=choices, settings=settings)
            case "users":
                has_key = bool(accounts.access.api_key)
                return fragment(
                    "settings.users", roster=accounts.roster, person=acting(), has_key=has_key, settings=settings
                )
        raise NotFoundError("The settings have no such part.")

    @router.post("/folders/add")
    def add_folder(folder: _Folder) -> None:
        folders.add(folder.path)

    @router.post("/folders/remove")
    def remove_folder(folder: _Folder) -> None:
        folders.remove(folder.path)

    @router.post("/folders/decline")
    def decline_folder(folder: _Folder) -> None:
        folders.decline(folder.path)

    @router.post("/aliases/add")
    def add_alias(alias: _Alias) -> None:
        require_admin("add an alias")
        if own := shared.catalog.find(alias.pattern.strip()):
            raise LoadstoneError(f"That is a name of {own.name}, and a model's own name goes before any alias.")
        preferences.add_alias(alias.pattern, None if alias.target == CURRENT else shared.catalog.get(alias.target).name)

    @router.post("/aliases/remove")
    def remove_alias(alias: _Alias) -> None:
        preferences.remove_alias(alias.pattern)

    @router.post("/idle")
    def set_idle_timeout(idle: _Idle) -> None:
        preferences.set_idle_seconds(idle.seconds)

    return router


def _in_words(seconds: float) -> str:
    if not seconds:
        return "Never"
    unit, size = next((one for one in (("hour", 3600), ("minute", 60)) if not seconds % one[1]), ("second", 1))
    return f"After {seconds / size:g} {unit}{'' if seconds == size else 's'}"
