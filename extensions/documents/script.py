"""Answers from your documents, and names its sources.

The passages that are nearest in meaning to a message go to the model with it. The documents are the administrator's:
other users are told nothing of them, unless they are shared.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from loadstone import LoadstoneError
from loadstone.extension import Extension, Forbidden, HttpRequest, Message, Refusal, Reply, User
from loadstone.retrieval.embedder import DEFAULT_MODEL
from loadstone.retrieval.folder_index import FolderIndex
from loadstone.retrieval.quoting import quoted, with_sources

extension = Extension(
    "Documents",
    settings={
        "folder": "",
        "on": True,
        "shared": False,
        "passages": 3,
        "least_similarity": 0.25,
        "model": DEFAULT_MODEL,
    },
)


def folder() -> Path:
    """The user's own. Nothing is ever written to it, or deleted from it."""
    chosen = extension.settings["folder"]
    return Path(chosen).expanduser().absolute() if chosen else extension.data_dir / "files"


def uploads() -> Path:
    return extension.data_dir / "uploads"


@cache
def _index() -> FolderIndex:
    assert extension.hooks.open_index is not None
    if not extension.settings["folder"]:
        folder().mkdir(parents=True, exist_ok=True)
    return extension.hooks.open_index([uploads(), folder()], extension.data_dir / "cache")


@contextmanager
def index() -> Iterator[FolderIndex]:
    """What goes wrong with a file or a model is no fault of the extension's, so it stays on."""
    try:
        opened = _index()
        if not folder().is_dir():
            raise Refusal(f"There is no folder {folder()}. Correct documents-folder in the settings file.")
        yield opened
    except LoadstoneError as error:
        raise Refusal(str(error)) from None


def is_set(switch: str) -> bool:
    """Strictly, because "false" in quotes would count as true."""
    if not isinstance(value := extension.settings[switch], bool):
        raise Refusal(f"documents-{switch} must be true or false, with no quotes. Correct it in the settings file.")
    return value


def may_read(user: User) -> bool:
    return user.is_admin or is_set("shared")


def wanted() -> tuple[int, float]:
    return int(extension.settings["passages"]), float(extension.settings["least_similarity"])


@extension.messages
def add_passages(messages: list[Message], reply: Reply) -> list[Message]:
    if not (is_set("on") and may_read(reply.user)) or messages[-1].role != "user":
        return messages
    with index() as documents:
        passages, unread = documents.look_up(messages, reply.model, *wanted())
        if not (unread or documents.has_passages):
            raise Refusal("There is nothing to look up yet. Add files under Documents, in the chat's settings.")
    reply.state["found"] = passages, unread
    if not passages:
        return messages
    return [*messages[:-1], messages[-1].with_content(quoted(passages, messages[-1].content))]


@extension.output
def add_sources(text: str, reply: Reply) -> str:
    return with_sources(text, *reply.state.get("found", ((), ())))


@extension.route("GET", "search")
def search(request: HttpRequest) -> list[dict[str, object]]:
    if not may_read(request.user):
        raise Forbidden("They are the administrator's, and have not been shared.")
    if not (question := request.query.get("q", "").strip()):
        raise Refusal("Give the words to search for, as ?q=WORDS.")
    with index() as documents:
        documents.refresh()
        return [vars(passage) for passage in documents.search(question, *wanted())]


@extension.panel
def panel() -> None:
    from .panel import build_panel

    build_panel(extension, index, folder(), uploads())
