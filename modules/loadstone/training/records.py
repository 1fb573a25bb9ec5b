"""Turns one record of a data set into an example, whichever of the usual shapes and field names it has."""

import json
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from loadstone.errors import BadFileError
from loadstone.files import whole_text
from loadstone.message import Message, Role
from loadstone.training.examples import Example
from loadstone.units import format_names

PROMPTS = ("instruction", "prompt", "question", "input", "user", "human", "query")
REPLIES = ("response", "output", "completion", "answer", "reply", "assistant", "target")
CONTEXTS = ("input", "context")
SYSTEMS = ("system", "system_prompt")
_READ = {*PROMPTS, *REPLIES, *CONTEXTS, *SYSTEMS, "text", "messages", "conversations", "role", "content", "weight"}
_OTHER_SPELLINGS = {f"{name}s": name for name in (*PROMPTS, *REPLIES, "text")} | {
    "queries": "query",
    "replies": "reply",
    "q": "question",
    "a": "answer",
    "user_message": "user",
    "user_prompt": "prompt",
    "assistant_message": "assistant",
    "assistant_response": "response",
    "system_message": "system",
}
_CONVERSATIONS = {
    "messages": "chat messages",
    "conversations": "ShareGPT conversations",
    "conversation": "chat messages",
}
_WEIGHT_NAMES = ("weight", "train")  # OpenAI's and Axolotl's
_LEARNT, _UNLEARNT = re.compile(r"(1([.,]0*)?|true)?"), re.compile(r"0([.,]0*)?|false")
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "bing", "bard"), "assistant"),
}


class RecordReader:
    """Remembers, over one file, what shapes it met and what it did not use."""

    def __init__(self, file: str, replies: bool) -> None:
        self._file, self._replies, self._where = file, replies, ""
        self._kinds: dict[str, None] = {}
        self._unused: dict[str, None] = {}
        self._unanswered: list[str] = []
        self._weightless: list[str] = []
        self._unlearnt: list[int] = []  # of the record that is being read

    @property
    def kind(self) -> str:
        return " and ".join(self._kinds)

    @property
    def notes(self) -> tuple[str, ...]:
        notes = {
            "These fields are not used": [*self._unused],
            "Left out, for an empty question, reply or text": self._unanswered,
            "Left out, for a weight of 0": self._weightless,
        }
        return tuple(f"{words}: {format_names(names)}." for words, names in notes.items() if names)

    def read(self, where: str, record: Any) -> Example | None:
        self._where, self._unlearnt = where, []
        fields = self._fields({"messages": record} if isinstance(record, list) else record)
        turns, text = self._turns(fields), ""
        if turns is None:
            if "text" not in fields:
                self._refuse(
                    f"has {format_names([*fields]) or 'no fields'}, and none of the shapes that can be read. Use "
                    "`prompt` and `response`, `instruction` and `output`, `messages`, `conversations` or `text`. "
                    "In a CSV file, the first row gives these names"
                )
            self._kinds["plain text"], turns, text = None, [], self._text(fields.pop("text"))
            if not self._replies:
                turns, text = [Message("user", text)], ""
        if self._replies and "plain text" in self._kinds and len(self._kinds) > 1:
            self._refuse("mixes plain text with conversations. Keep each in a file of its own")
        has_no_weight = self._replies and self._has_no_weight(fields)
        self._note_unused(fields)
        last, unlearnt = ("assistant", self._unlearnt) if self._replies else ("user", [])
        while turns and not (turns[-1].role == last and turns[-1].content and len(turns) - 1 not in unlearnt):
            turns.pop()
        if has_no_weight or (unlearnt and not turns):
            self._weightless.append(where)
            return None
        if not text and not any(turn.content for turn in turns[: -1 if self._replies else None]):
            self._unanswered.append(where)
            return None
        return Example(where, tuple(turns), text, unlearnt=tuple(at for at in unlearnt if at < len(turns)))

    def _has_no_weight(self, fields: dict[str, Any]) -> bool:
        """For a whole record. Any other weight stays among the unused fields."""
        weight = str(fields.get("weight")).strip().lower()
        if (is_zero := bool(_UNLEARNT.fullmatch(weight))) or _LEARNT.fullmatch(weight):
            del fields["weight"]
        return is_zero

    def _note_unused(self, fields: dict[str, Any]) -> None:
        self._unused |= dict.fromkeys(name for name, value in fields.items() if name and value not in ("", None))

    def _turns(self, fields: dict[str, Any]) -> list[Message] | None:
        """Takes the fields that it uses out of `fields`."""

        def take(names: tuple[str, ...]) -> str:
            return self._text(fields.pop(next((name for name in names if name in fields), None) or "\0", None))

        system = take(SYSTEMS) if fields.keys() & {*_CONVERSATIONS, *PROMPTS} else ""
        turns = [Message("system", system)] if system else []
        if key := next((key for key in _CONVERSATIONS if key in fields), None):
            if not isinstance(messages := fields.pop(key), list):
                self._refuse(f"must have a list of messages under `{key}`")
            self._kinds[_CONVERSATIONS[key]] = None
            turns += [self._turn(message, at) for at, message in enumerate(messages, len(turns))]
        elif prompt := next((key for key in PROMPTS if key in fields), None):
            if self._replies and not fields.keys() & {*REPLIES}:
                self._refuse(f"has `{prompt}`, but no `response` or `output` to learn. Add one")
            self._kinds["Alpaca records" if prompt == "instruction" else "prompt and response pairs"] = None
            question = "\n\n".join(filter(None, (take(PROMPTS), take(CONTEXTS))))
            turns += [Message("user", question), Message("assistant", take(REPLIES))]
        else:
            return None
        return turns

    def _turn(self, message: Any, index: int) -> Message:
        fields = self._fields(message)
        speaker = fields.pop("role" if "role" in fields else "from", None)
        if (role := _ROLES.get(str(speaker).strip().lower())) is None:
            self._refuse(f"has a message from {speaker!r}. Its `role` must be system, user or assistant")
        if fields.get("tool_calls") or not fields.keys() & {"content", "value"}:
            self._refuse("has a message with tool calls, or with no `content`. Only text can be learnt")
        content = fields.pop("content" if "content" in fields else "value")
        for weight in [self._text(fields.pop(name, None)).strip().lower() for name in _WEIGHT_NAMES]:
            if role == "assistant" and _UNLEARNT.fullmatch(weight):
                self._unlearnt.append(index)
            elif role == "assistant" and not _LEARNT.fullmatch(weight):
                self._refuse(f"has a reply with a weight of {weight[:20]}. Give 1 to learn it, or 0 not to")
        self._note_unused(fields)
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            return Message(role, "\n".join(self._text(part["text"]) for part in content))
        return Message(role, self._text(content))

    def _fields(self, record: Any) -> dict[str, Any]:
        if not isinstance(record, dict):
            self._refuse('must hold objects, such as {"prompt": "...", "response": "..."}')
        return dict(record)

    def _text(self, value: object) -> str:
        if isinstance(value, dict | list):
            self._refuse("has a list or an object where text belongs. Put the text in quotes")
        text = value if isinstance(value, str) else "" if value is None else json.dumps(value)
        text = _trimmed(text.replace("\r\n", "\n"))
        try:
            text.encode()
        except UnicodeEncodeError:
            self._refuse("has half of a surrogate pair in it, which is not text. Remove it")
        return text

    def _refuse(self, why: str) -> NoReturn:
        raise BadFileError(f"{self._where.capitalize()} of {self._file} {why}.")


def _trimmed(text: str) -> str:
    """Without its padding, but with its first line's indent, which is part of code or verse."""
    body = text.strip()
    indent = text[: len(text) - len(text.lstrip())].rpartition("\n")[2]
    is_padding = (indent == " " and "\n " not in body) or ("\n" not in body and text.endswith(" "))
    return body if is_padding or not body else indent + body


def usual_name(name: str) -> str:
    plain = _plain(name)
    return _OTHER_SPELLINGS.get(plain, plain)


def usual_names(pairs: Sequence[tuple[str, Any]], where: str, noun: str) -> list[tuple[str, Any]]:
    """`Questions:` becomes `question`. Of two that are read under one name, neither is chosen in silence."""
    names = [_plain(name) for name, _ in pairs]
    given, seen, renamed = set(names), set(), []
    for name, (_, value) in zip(names, pairs, strict=True):
        if name in _OTHER_SPELLINGS and _OTHER_SPELLINGS[name] not in given and not isinstance(value, list | dict):
            name = _OTHER_SPELLINGS[name]
        if name in seen and name in _READ:
            raise BadFileError(f"{where} has more than one {noun} named `{name}`. Rename or remove all but one.")
        seen.add(name)
        renamed.append((name, value))
    return renamed


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", whole_text(name).strip().strip("\ufeff#*:").strip().lower())
