"""What the Chat tab can have open, by one string: a chat's id, "" for a new chat, or a project's page."""

from loadstone.chat.store.chats import ChatStore
from loadstone.chat.store.records import ChatSettings

PROJECT = "project:"  # before its id. projects.html and projects.js spell it too


def project_at(place: str) -> str | None:
    return place.removeprefix(PROJECT) if place.startswith(PROJECT) else None


def exists(store: ChatStore, place: str) -> bool:
    return bool(store.projects.find(project_id) if (project_id := project_at(place)) else store.find(place))


def settings_at(store: ChatStore, place: str) -> ChatSettings:
    """Of a new chat, or of what has been deleted, the defaults."""
    owner = store.projects.find(project_id) if (project_id := project_at(place)) else store.find(place)
    return owner.settings if owner else store.defaults()


def change_settings_at(store: ChatStore, place: str, changes: dict[str, object]) -> None:
    if project_id := project_at(place):
        store.projects.change_settings(project_id, changes)
    else:
        store.change_settings(place, changes)


def source_of(store: ChatStore, chat_id: str) -> tuple[str | None, ChatSettings]:
    """The settings that a chat follows, with the name of the project if they are a project's."""
    project = store.projects.find(chat.project_id) if (chat := store.find(chat_id)) else None
    return (project.name, project.settings) if project else (None, store.defaults())
