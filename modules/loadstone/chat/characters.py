"""Who the model plays, and what it is told of that."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

_PLACEHOLDER = re.compile(r"\{\{(char|user)\}\}|<(BOT|USER)>", re.IGNORECASE)
_EXAMPLE_START = re.compile(r"^\s*<START>\s*$", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class Lore:
    """An entry of a card's book. The model is told it once one of its keys has come up."""

    content: str
    keys: list[str] = field(default_factory=list)
    secondary_keys: list[str] = field(default_factory=list)  # if there are any, one of these is needed too
    constant: bool = False
    case_sensitive: bool = False

    def applies(self, text: str) -> bool:
        def any_of(keys: list[str]) -> bool:
            return any(key in text if self.case_sensitive else key.casefold() in text.casefold() for key in keys if key)

        return self.constant or (any_of(self.keys) and (not self.secondary_keys or any_of(self.secondary_keys)))


@dataclass(frozen=True)
class Character:
    name: str
    description: str = ""
    greetings: list[str] = field(default_factory=list)  # the first is shown, and the others are its versions
    example_dialogue: str = ""
    user_name: str = ""
    soft_prompt: str = ""
    picture: str = ""  # WebP, in base64
    reminder: str = ""  # comes after the last message
    lore: list[Lore] = field(default_factory=list)
    lore_depth: int = 2  # how many of the last messages are looked at for its keys
    about: dict[str, Any] = field(default_factory=dict)  # a card's credits and tags

    @property
    def user(self) -> str:
        return self.user_name or "User"

    def filled(self, text: str) -> str:
        return _PLACEHOLDER.sub(lambda match: self.user if "user" in match[0].lower() else self.name, text)

    def system_text(self, messages: Sequence[str]) -> str:
        recent = "\n".join(messages[-self.lore_depth :] if self.lore_depth > 0 else ())
        examples = _EXAMPLE_START.sub("", self.example_dialogue).strip()
        parts = [
            f"You are {self.name}, talking with {self.user_name or 'the user'}.",
            self.description,
            examples and f"Example dialogue:\n{examples}",
            *(entry.content for entry in self.lore if entry.applies(recent)),  # last, as they change from turn to turn
        ]
        return self.filled("\n\n".join(part.strip() for part in parts if part.strip()))
