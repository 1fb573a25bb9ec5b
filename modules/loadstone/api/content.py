"""A message's content, in any protocol's parts: text, and pictures as data."""

from collections.abc import Sequence
from typing import Any

from loadstone.errors import LoadstoneError, TooLargeError
from loadstone.generation.dialects.reply_marks import CLOSING, OPENING
from loadstone.message import Image, Message, Part, Role, Text, ToolResult
from loadstone.pictures import opened, picture_from_base64

Content = str | list[dict[str, Any]] | None

MOST_REQUEST_PIXELS = 500_000_000  # a small file can hold a huge picture, and each is decoded to check it
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_PICTURE_TYPES = ("image_url", "input_image", "image")


class ContentReader:
    """For one request, whose pictures it numbers and bounds. It decodes them, so it is not for the event loop."""

    def __init__(self) -> None:
        self._count = self._pixels = 0

    def message(self, role: Role, content: Content, more: Sequence[Part] = ()) -> Message:
        message = Message(role, parts=[*self._parts(content), *more])
        if message.images and role != "user":
            raise LoadstoneError(f"A picture cannot be in a message of the role {role}. Put it in the user's.")
        return message

    def result(self, call_id: str, content: Content, prefix: str = "") -> Message:
        parts = self._parts(content)
        text = "\n".join(part.text for part in parts if isinstance(part, Text))
        pictures = (part for part in parts if isinstance(part, Image))
        return Message("user", parts=[ToolResult(call_id, prefix + text), *pictures])

    def _parts(self, content: Content) -> list[Text | Image]:
        """In their order. Texts that follow each other become lines of one."""
        if isinstance(content, str):
            return [Text(content)]
        if not content:
            return [Text("")]
        runs: list[list[str] | Image] = []
        for part in content:
            if part.get("type") in _PICTURE_TYPES:
                runs.append(self._picture(part))
            elif runs and isinstance(runs[-1], list):
                runs[-1].append(_text(part))
            else:
                runs.append([_text(part)])
        return [run if isinstance(run, Image) else Text("\n".join(run)) for run in runs]

    def _picture(self, part: dict[str, Any]) -> Image:
        self._count += 1
        name, source = f"Picture {self._count}", part.get("image_url") or part.get("source")
        data = source.get("data") or source.get("url") if isinstance(source, dict) else source
        if not isinstance(data, str):
            raise LoadstoneError(f"{name} has no data, and Loadstone keeps no files by id. Send its data, in base64.")
        image = picture_from_base64(data, name)
        with opened(image.data) as picture:
            self._pixels += picture.width * picture.height
        if self._pixels > MOST_REQUEST_PIXELS:
            raise TooLargeError(
                f"The pictures have more than {MOST_REQUEST_PIXELS:,} pixels in all. Send fewer, or smaller ones."
            )
        return image


def carried_on(messages: Sequence[Message]) -> dict[str, Any]:
    """For a `GenerationRequest` in which a last message from the assistant is the beginning of the reply."""
    last = messages[-1]
    if not messages[1:] or last.role != "assistant" or last.calls:
        return {"messages": messages}
    # With no answer after it, the reasoning is what goes on.
    thought = last.reasoning and f"{OPENING}\n{last.reasoning}" + (last.content and f"\n{CLOSING}\n\n")
    return {"messages": messages[:-1], "beginning": thought + last.content}


def _text(part: dict[str, Any]) -> str:
    kind, source = str(part.get("type"))[:64], part.get("source")
    if kind == "document" and isinstance(source, dict) and source.get("type") == "text":
        kind, part = "text", {"text": source.get("data")}
    elif kind == "tool_reference":  # every tool is listed from the start, so its name is enough
        kind, part = "text", {"text": part.get("tool_name") or part.get("name")}
    if kind not in _TEXT_KEYS:
        raise LoadstoneError(
            f"Only text and pictures can be read, not a content part of type '{kind}'. Send a file's text, or its "
            "pages as pictures."
        )
    if not isinstance(text := part.get(_TEXT_KEYS[kind]), str):
        raise LoadstoneError(f"A content part of type '{kind}' needs its `{_TEXT_KEYS[kind]}`, as text.")
    return text
