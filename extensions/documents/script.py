"""Answers from a folder of your documents, and names its sources.

The passages that are nearest in meaning to a message go to the model with it. The documents are the administrator's:
other users are told nothing of them, unless they are shared.
"""

import re
from collections.abc import Callable
from functools import cache
from pathlib import Path

from loadstone.extension import Extension, Forbidden, HttpRequest, Message, Refusal, Reply, User

from .index import Embedded, Index, Passage

extension = Extension(
    "Documents",
    settings={
        "folder": "",
        "on": True,
        "shared": False,
        "passages": 3,
        "least_similarity": 0.25,
        "model": "sentence-transformers/all-MiniLM-L6-v2",
    },
)


@extension.worker
def embed() -> Callable[[str], Embedded]:
    from .embedding import Embedder

    embedder: Callable[[str], Embedded] = Embedder(extension.settings["model"]).embed
    return embedder


@cache
def index() -> Index:
    chosen = extension.settings["folder"]
    folder = Path(chosen).expanduser().absolute() if chosen else extension.data_dir / "files"
    if not chosen:
        folder.mkdir(parents=True, exist_ok=True)
    return Index(folder, extension.data_dir / "cache", extension.settings["model"], extension.read_text, embed)


def is_set(switch: str) -> bool:
    """Strictly, because "false" in quotes would count as true."""
    if not isinstance(value := extension.settings[switch], bool):
        raise Refusal(f"documents-{switch} must be true or false, with no quotes. Correct it in the settings file.")
    return value


def may_read(user: User) -> bool:
    return user.is_admin or is_set("shared")


def find(question: str) -> list[Passage]:
    return index().nearest(question, int(extension.settings["passages"]), float(extension.settings["least_similarity"]))


@extension.messages
def add_passages(messages: list[Message], reply: Reply) -> list[Message]:
    if not (is_set("on") and may_read(reply.user)) or messages[-1].role != "user":
        return messages
    reply.state["passages"] = passages = find(messages[-1].content)
    if not passages:
        return messages
    quoted = "\n\n".join(f"[{number}] {one.file}\n{one.text}" for number, one in enumerate(passages, 1))
    asked = f"{quoted}\n\nAnswer from these passages, if they hold the answer.\n\n{messages[-1].content}"
    return [*messages[:-1], Message("user", asked)]


@extension.output
def add_sources(text: str, reply: Reply) -> str:
    if not (passages := reply.state.get("passages")):
        return text
    listed = [f"{at}. {literal(one.file)}: “{literal(excerpt(one.text))}”" for at, one in enumerate(passages, 1)]
    open_fence = "\n```" * (len(re.findall(r"^\s*```", text, re.MULTILINE)) % 2)  # of a reply that was cut short
    return f"{text.rstrip()}{open_fence}\n\n**Sources**\n\n" + "\n".join(listed)


@extension.route("GET", "search")
def search(request: HttpRequest) -> list[dict[str, object]]:
    if not may_read(request.user):
        raise Forbidden("They are the administrator's, and have not been shared.")
    if not (question := request.query.get("q", "").strip()):
        raise Refusal("Give the words to search for, as ?q=WORDS.")
    return [vars(passage) for passage in find(question)]


@extension.panel
def panel() -> None:
    import gradio as gr

    def read_now() -> str:
        try:
            index().refresh()
        except Refusal as refusal:
            return str(refusal)
        return index().summary()

    def switch(setting: str, label: str) -> None:
        box = gr.Checkbox(lambda: extension.settings[setting] is True, label=label)
        box.input(lambda on: extension.remember(**{setting: on}), box, queue=False, trigger_mode="always_last")

    switch("on", "Look things up in my documents")
    switch("shared", "Share them with all users")
    summary = gr.Textbox(lambda: index().summary(), label="Folder", lines=3, interactive=False)
    gr.Button("Read the folder now", size="sm").click(read_now, None, summary, queue=False)


def excerpt(text: str) -> str:
    words = text.split()
    return " ".join(words[:14]) + "…" * (len(words) > 14)


def literal(text: str) -> str:
    """So that it is not read as Markdown."""
    return re.sub(r"[\\`*_\[\]<>$~#|]", r"\\\g<0>", " ".join(text.split()))
