"""How much of a model's context is left for documents."""

from collections.abc import Sequence
from functools import partial

from loadstone.errors import LoadstoneError
from loadstone.generation.fitting import prompt_budget
from loadstone.generation.prompts import count_tokens
from loadstone.message import Message
from loadstone.models.model import Model
from loadstone.retrieval.passages import Passage
from loadstone.retrieval.quoting import within_budget
from loadstone.units import format_names

_SHARE_OF_THE_ROOM = 0.75  # the rest is for the template, and for a little of the chat before


def room_beside(model: Model, kept: Sequence[str], max_tokens: int | None = None) -> int:
    """In tokens, beside those texts and the reply."""
    room = prompt_budget(model.runtime.context_length, max_tokens) - count_tokens(model, "\n".join(kept))
    return int(room * _SHARE_OF_THE_ROOM)


def fit_passages(
    found: Sequence[Passage], model: Model, messages: Sequence[Message], max_tokens: int | None = None
) -> list[Passage]:
    """As many as fit beside the system text and the last message. Older messages make way for them."""
    kept = [message.content for message in messages[:-1] if message.role == "system"] + [messages[-1].content]
    fitted = within_budget(found, partial(count_tokens, model), room_beside(model, kept, max_tokens))
    if found and not fitted:
        files = format_names([*dict.fromkeys(one.file for one in found)])
        raise LoadstoneError(
            f"The context has no room for the passages of {files}. Shorten the message, or raise context_length."
        )
    return fitted
