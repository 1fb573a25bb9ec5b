"""Saved chats as training data."""

from collections.abc import Sequence

from loadstone.chat.store.chats import ChatStore
from loadstone.errors import LoadstoneError, NotFoundError
from loadstone.message import Message
from loadstone.training.examples import Dataset, Example
from loadstone.units import format_names


def read_chats(store: ChatStore, wanted: Sequence[str]) -> Dataset:
    """`wanted` are ids or titles; none means all. Each gives the branch on show, up to its first unfinished reply.

    Their system prompts are left out, so that the soft prompt learns to do that work.
    """
    chats = store.recent(2**31)
    for name in wanted:
        if not any(name in (chat.id, chat.title) for chat in chats):
            raise NotFoundError(
                f"There is no chat titled '{name}'. The newest are {format_names([c.title for c in chats])}."
            )
    examples, truncated = [], []
    for chat in (chat for chat in chats if not wanted or {chat.id, chat.title} & {*wanted}):
        messages, where = store.thread(chat.id), f"the chat “{chat.title}”"
        replies = [at for at, message in enumerate(messages) if message.role == "assistant"]
        end = next((at for at in replies if messages[at].status != "done" or not messages[at].for_model.strip()), None)
        kept = messages if end is None else messages[:end]
        truncated += [] if end is None else [where]
        while kept and kept[-1].role == "user":
            kept = kept[:-1]
        if any(message.role == "user" for message in kept):  # more than a character's greeting
            turns = tuple(Message(message.role, message.for_model) for message in kept)
            examples.append(Example(where, turns, unfinished=kept[-1].details.get("reason") == "length"))
    if not examples:
        raise LoadstoneError("There is no saved chat with a finished reply in it. Chat first, or give a file.")
    notes = (
        (f"From a stopped or failed reply on, messages are left out of {format_names(truncated)}.",)
        if truncated
        else ()
    )
    return Dataset("saved chats", "chat messages", tuple(examples), notes)
