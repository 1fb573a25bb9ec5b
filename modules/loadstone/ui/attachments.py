"""Files on their way into a message. Their text waits in the chat database, and the page holds only their ids."""

from collections.abc import Mapping, Sequence
from typing import Any

from loadstone.chat.documents import attachment_of
from loadstone.chat.store.draft_files import DraftFiles
from loadstone.chat.store.records import Attachment
from loadstone.errors import LoadstoneError
from loadstone.generation.prompts import can_count
from loadstone.shared import SharedState
from loadstone.ui.fragments import fragment
from loadstone.ui.transfers import Uploads


def read_attachment(shared: SharedState, uploads: Uploads, upload: str) -> dict[str, Any]:
    ((name, data), *_), model = uploads.get(upload, last_use=True).items(), shared.selection.current
    file, remark = attachment_of(name, data, shared.settings.limits, model)
    cost = fragment("composer.cost", tokens=file.tokens, exact=can_count(model), model=model)
    return {"id": shared.chats.store.draft_files.add(file), "cost": cost.strip(), "remark": remark}


def attached(kept: DraftFiles, listed: Sequence[Mapping[str, str]]) -> list[Attachment]:
    files = []
    for one in listed:
        if not one.get("id"):
            raise LoadstoneError(f"{one['name']} is still being read. Wait for it, or remove it.")
        if (file := kept.find(one["id"])) is None:
            raise LoadstoneError(f"{one['name']} is no longer kept. Remove it, and attach it again.")
        files.append(file)
    return files
