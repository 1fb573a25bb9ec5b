"""Where a chat's settings come from: its project's, or else the person's defaults for new chats.

A chat stores all of its settings. When their source changes, it takes those that it had not changed for itself.
"""

import sqlite3
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from typing import Any

from loadstone.chat.store.preferences import read_preference, write_preference
from loadstone.chat.store.records import ChatSettings

_DEFAULTS = "chat_defaults"
_MIX = ("soft_prompt", "strength", "blend_with", "blend", "stacked", "strengths")  # they make sense only together
_GROUPS = [_MIX, *((one.name,) for one in fields(ChatSettings) if one.name not in (*_MIX, "character"))]


def read_defaults(db: sqlite3.Connection) -> ChatSettings:
    return ChatSettings(**read_preference(db, _DEFAULTS, {}))


def write_defaults(db: sqlite3.Connection, settings: ChatSettings) -> None:
    """A character opens a chat with a greeting, and the model in use is remembered anyway, so neither is a default."""
    write_preference(db, _DEFAULTS, asdict(replace(settings, character="", model="")))


def inherited(settings: ChatSettings, old_sources: Sequence[ChatSettings], source: ChatSettings) -> ChatSettings:
    """With the source's values in the place of those that came from one of the old sources."""
    changes: dict[str, Any] = {}
    for names in _GROUPS:
        if any(all(getattr(settings, name) == getattr(old, name) for name in names) for old in old_sources):
            changes |= {name: getattr(source, name) for name in names}
    return replace(settings, **changes)
