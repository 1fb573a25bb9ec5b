"""A message with pictures is refused, before it is stored, if a model that would answer it cannot see."""

from collections.abc import Mapping, Sequence
from typing import Any

from loadstone.chat.store.records import ChatSettings, StoredMessage
from loadstone.chat.variants import Variant, settled
from loadstone.errors import LoadstoneError
from loadstone.models.model import Model
from loadstone.models.selection import ModelSelection


def pictures_in(details: Mapping[str, Any]) -> list[str]:
    """The digests of those that are attached to a stored message."""
    return [digest for file in details.get("attachments", ()) for digest in file.get("pictures", ())]


def check_sight(models: ModelSelection, settings: ChatSettings, variants: Sequence[Variant] = ()) -> None:
    """Of each choice in a comparison, or else of the chat's model. One that is being switched to tells in its reply."""
    if not (variants or settings.model):
        if models.current and not models.manager.loading:
            models.current.check_sees()
        return
    for one in settled(variants, models) if variants else [Variant(settings.model)]:
        if (loaded := models.manager.find(one.model)) and one.loader in ("", loaded.load_plan.loader):
            loaded.check_sees()
        elif not ((entry := models.manager.catalog.get(one.model)).sees or entry.format == "remote"):
            raise LoadstoneError(f"{one.model} cannot take pictures. Choose a model that can see, or leave them out.")


def unseen_pictures(past: Sequence[StoredMessage], model: Model) -> int:
    """How many of the user's earlier pictures a reply goes without. Such a chat can still be carried on."""
    asked = (one for one in past if one.role == "user" and not model.capabilities.pictures)
    return sum(len(pictures_in(one.details)) for one in asked)
