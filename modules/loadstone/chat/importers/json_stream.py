"""JSON that is read a value at a time, so that a file of any size needs the memory of its largest chat.

ijson is not used: its parser gives up on half of a surrogate pair and on a 20-digit number, and real exports have both.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from loadstone.errors import BadFileError, TooLargeError
from loadstone.settings import limit_hint
from loadstone.units import MIB, format_bytes

_BETWEEN = re.compile(r"[\s,]*")
# An object whose last member is the list of chats, as in our own export.
_WRAPPER = re.compile(r'(\{(?:\s*"\w+"\s*:\s*(?:"[\w-]*"|\d+)\s*,)+\s*"chats"\s*:\s*)\[')
_LONGEST_WRAPPER = 200
_DECODER = json.JSONDecoder()


class JsonStream:
    def __init__(self, read: Callable[[int], str], name: str, most: int, piece: int = MIB // 8) -> None:
        """No value that is parsed whole may have more than `most` characters."""
        self._read, self._name, self._most, self._piece = read, name, most, piece
        self._text, self._at, self._lines_before = "", 0, 0

    def values(self) -> Iterator[Any]:
        """The file's one value, or one for each line. A list comes as an iterator, to be used up before the next."""
        while first := self._next_character():
            while len(self._text) - self._at < _LONGEST_WRAPPER and self._read_more():
                pass
            if first == "[":
                self._at += 1
                yield self._items()
            elif wrapper := _WRAPPER.match(self._text, self._at):
                self._at = wrapper.end()
                yield json.loads(wrapper[1] + "null}") | {"chats": self._items()}
                self._end_wrapper()
            else:
                yield self._value()

    def _items(self) -> Iterator[Any]:
        while self._next_character() != "]":
            yield self._value()
        self._at += 1

    def _end_wrapper(self) -> None:
        if self._next_character() == "}":
            self._at += 1
        else:  # more members follow, and are read as an object of their own
            self._text, self._at = f"{self._text[: self._at]}{{{self._text[self._at :]}", self._at
            self._value()

    def _next_character(self) -> str:
        while True:
            between = _BETWEEN.match(self._text, self._at)
            assert between is not None
            self._at = between.end()
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # It may only be cut short by the end of what has been read.
                is_at_end = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if is_at_end and self._read_more():
                    continue
                why = (
                    "it ends too soon" if is_at_end and error.pos >= len(self._text) else error.msg.removesuffix(" at")
                )
                raise self._invalid(f"{why}, in line {self._lines_before + error.lineno:,}") from None
            except (ValueError, RecursionError):
                raise self._invalid("it is nested too deep, or has a number of thousands of digits") from None
            if isinstance(value, int | float) and len(self._text) - end < 3 and self._read_more():
                continue  # the number may go on
            self._at = end
            return value

    def _read_more(self) -> bool:
        """Doubles what is at hand, so that the attempts at a long value add up to twice its length."""
        if (held := len(self._text) - self._at) > self._most:
            most, hint = format_bytes(self._most), limit_hint("archive_member_bytes")
            raise TooLargeError(f"{self._name} holds a chat of more than {most}. {hint}")
        if more := self._read(min(max(self._piece, held), self._most + 1 - held)):
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _invalid(self, why: str) -> BadFileError:
        return BadFileError(f"{self._name} is not valid JSON ({why}). Correct it, or export it again.")
