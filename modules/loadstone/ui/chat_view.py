"""What the Chat tab shows of the store: the list of chats, and a window on a chat or a project."""

import time
from dataclasses import dataclass
from typing import Self

from markupsafe import Markup

from loadstone.chat.store.records import Chat
from loadstone.chat.store.trash import KEPT_SECONDS, recently_deleted
from loadstone.shared import SharedState
from loadstone.ui.chat_places import project_at
from loadstone.ui.fragments import fragment
from loadstone.ui.transcript import message_html

LIST_STEP = 100
_STEP = 20  # messages
_FEATURED = 6
_IN_SIDEBAR = 8  # of a project's chats


@dataclass(frozen=True)
class Window:
    """Only so many messages are drawn, so a long chat costs the browser no more than a short one."""

    later: int = 0  # how many are left out at the end
    count: int = _STEP

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(*map(int, text.split())) if text else cls()

    @classmethod
    def around(cls, height: int) -> Self:
        return cls(max(0, height - _STEP // 2))

    def __str__(self) -> str:
        return f"{self.later} {self.count}"


def deleted_records(shared: SharedState, since: float = 0) -> list[tuple[str, str, str]]:
    """The deleted characters and presets: each one's kind, its removal and its name."""
    removed = {"Character": shared.characters.removed_since(since), "Preset": shared.presets.removed_since(since)}
    return [(kind, removal, name) for kind, names in removed.items() for removal, name in names.items()]


def list_html(shared: SharedState, place: str, chat: Chat | None, count: int) -> str:
    """Of the projects, only the open one lists its chats, so the work does not grow with what is stored."""
    store = shared.chats.store
    chats = store.in_project(None, count + 1)
    opened = chat.project_id if chat else project_at(place)
    latest = store.in_project(opened, _IN_SIDEBAR + 1) if opened else []
    inside = latest[:_IN_SIDEBAR]
    if chat and opened and chat.id not in [one.id for one in inside]:
        inside.append(chat)
    return fragment(
        "chat.list",
        pinned=store.pinned(),
        projects=store.projects.names(),
        opened=opened,
        inside=[one for one in inside if not one.pinned],
        more_inside=len(latest) > _IN_SIDEBAR,
        recent=[one for one in chats[:count] if not one.pinned],
        current=place,
        more=count + LIST_STEP if chats[count:] else None,
        has_deleted=bool(recently_deleted(store.database, 1) or deleted_records(shared, time.time() - KEPT_SECONDS)),
    )


def project_html(shared: SharedState, place: str, window: Window) -> str:
    """Empty unless a project's page is open. Here the window is on its chats."""
    store = shared.chats.store
    if (project := store.projects.find(project_at(place))) is None:
        return ""
    chats = store.in_project(project.id, window.count + 1)
    return fragment(
        "projects.page",
        project=project,
        documents=store.documents.listed(project.id),
        items=Markup(fragment("chat.dated_items", chats=chats[: window.count])),
        more=Window(0, window.count + LIST_STEP) if chats[window.count :] else None,
    )


def history_html(shared: SharedState, chat: Chat | None, window: Window) -> tuple[str, str]:
    """The finished messages, and the ids of those that are being written."""
    chats, characters = shared.chats, shared.characters.all()
    thread = chats.store.thread(chat.id, window.later + window.count + 1) if chat else []
    character = characters.get(chat.settings.character) if chat else None
    if not (chat and (thread or character)):
        return fragment("chat.welcome", characters=list(characters.items())[:_FEATURED]), ""
    later = window.later if window.later < len(thread) else 0
    has_earlier = len(thread) > later + window.count
    messages = [chats.as_it_stands(one) for one in thread[: len(thread) - later][-window.count :]]
    sides = []
    if chat.comparing and messages and not later:
        sides = [chats.as_it_stands(one) for one in filter(None, map(chats.store.message, messages.pop().versions))]
    live = sides if any(one.status == "streaming" for one in sides) else []
    if messages and messages[-1].status == "streaming":
        live = [messages.pop()]
    last = None if later or live or sides or not messages else messages[-1]
    html = fragment(
        "chat.history",
        key=chat.settings.character,
        character=character,
        messages=Markup("".join(message_html(one, last=one is last) for one in messages)),
        sides=Markup("" if live else "".join(message_html(one, comparing=True) for one in sides)),
        earlier=Window(later, window.count + _STEP) if has_earlier else None,
        later=Window(max(0, later - _STEP), window.count + min(later, _STEP)) if later else None,
    )
    return html, ",".join(str(one.id) for one in live)
