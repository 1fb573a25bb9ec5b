"""One record of a data set, in any of the usual shapes, as an example."""

from typing import Any, NoReturn

from loadstone.chat.templates import Role, Turn
from loadstone.errors import BadFileError
from loadstone.studio.examples import Example
from loadstone.units import format_names

_CONVERSATIONS = {
    "messages": "chat messages",
    "conversations": "ShareGPT conversations",
    "conversation": "chat messages",
}
_PROMPTS = ("instruction", "prompt", "question", "input", "user", "human", "query")
_REPLIES = ("response", "output", "completion", "answer", "reply", "assistant", "target")
_CONTEXTS = ("input", "context")
_SYSTEMS = ("system", "system_prompt")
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

    @property
    def kind(self) -> str:
        return " and ".join(self._kinds)

    @property
    def notes(self) -> tuple[str, ...]:
        notes = {
            "These fields are not used": [*self._unused],
            "Left out, for an empty question, reply or text": self._unanswered,
        }
        return tuple(f"{words}: {format_names(names)}." for words, names in notes.items() if names)

    def read(self, where: str, record: Any) -> Example | None:
        self._where = where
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
                turns, text = [Turn("user", text)], ""
        if self._replies and "plain text" in self._kinds and len(self._kinds) > 1:
            self._refuse("mixes plain text with conversations. Keep each in a file of its own")
        self._unused |= dict.fromkeys(name for name, value in fields.items() if name and value not in ("", None))
        last = "assistant" if self._replies else "user"
        while turns and not (turns[-1].role == last and turns[-1].content):
            turns.pop()
        if not text and not any(turn.content for turn in turns[: -1 if self._replies else None]):
            self._unanswered.append(where)
            return None
        return Example(where, tuple(turns), text)

    def _turns(self, fields: dict[str, Any]) -> list[Turn] | None:
        """Takes the fields that it uses out of `fields`."""

        def take(names: tuple[str, ...]) -> str:
            return self._text(fields.pop(next((name for name in names if name in fields), None) or "\0", None))

        if key := next((key for key in _CONVERSATIONS if key in fields), None):
            if not isinstance(messages := fields.pop(key), list):
                self._refuse(f"must have a list of messages under `{key}`")
            self._kinds[_CONVERSATIONS[key]], turns = None, [self._turn(message) for message in messages]
        elif prompt := next((key for key in _PROMPTS if key in fields), None):
            if self._replies and not fields.keys() & _REPLIES:
                self._refuse(f"has `{prompt}`, but no `response` or `output` to learn. Add one")
            self._kinds["Alpaca records" if prompt == "instruction" else "prompt and response pairs"] = None
            question = "\n\n".join(filter(None, (take(_PROMPTS), take(_CONTEXTS))))
            turns = [Turn("user", question), Turn("assistant", take(_REPLIES))]
        else:
            return None
        return [Turn("system", system), *turns] if (system := take(_SYSTEMS)) else turns

    def _turn(self, message: Any) -> Turn:
        fields = self._fields(message)
        speaker = fields.get("role", fields.get("from"))
        if (role := _ROLES.get(str(speaker).strip().lower())) is None:
            self._refuse(f"has a message from {speaker!r}. Its `role` must be system, user or assistant")
        if fields.get("tool_calls") or not fields.keys() & {"content", "value"}:
            self._refuse("has a message with tool calls, or with no `content`. Only text can be learnt")
        content = fields.get("content", fields.get("value"))
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            return Turn(role, "\n".join(self._text(part["text"]) for part in content))
        return Turn(role, self._text(content))

    def _fields(self, record: Any) -> dict[str, Any]:
        if not isinstance(record, dict):
            self._refuse('must hold objects, such as {"prompt": "...", "response": "..."}')
        return {key.strip().lower().replace(" ", "_"): value for key, value in record.items()}

    def _text(self, value: object) -> str:
        if isinstance(value, dict | list):
            self._refuse("has a list or an object where text belongs. Put the text in quotes")
        text = "" if value is None else str(value).replace("\r\n", "\n").strip()
        try:
            text.encode()
        except UnicodeEncodeError:
            self._refuse("has half of a surrogate pair in it, which is not text. Remove it")
        return text

    def _refuse(self, why: str) -> NoReturn:
        raise BadFileError(f"{self._where.capitalize()} of {self._file} {why}.")
