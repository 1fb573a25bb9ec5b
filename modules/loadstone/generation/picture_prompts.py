"""Pictures in a chat's prompt. While the prompt is text, each is a label; its layout then takes that place."""

import re
from collections.abc import Iterable, Mapping
from itertools import groupby

from loadstone.engine.pictures import PictureSegment
from loadstone.engine.request import Segment
from loadstone.engine.tokenizers.base import LITERAL_MARK
from loadstone.errors import LoadstoneError
from loadstone.message import Image, Message, Part, Text, ToolResult
from loadstone.models.model import Model

LABEL = re.compile(r"(\[picture [0-9a-f]{16}\])")


def label_of(image: Image) -> str:
    return f"[picture {image.digest[:16]}]"


def pictures_in(messages: Iterable[Message]) -> dict[str, Image]:
    return {label_of(image): image for message in messages for image in message.images}


def with_labels(message: Message) -> Message:
    """All of it is text, so it can be merged and reshaped like any other."""
    if not message.images:
        return message
    if message.result:
        return Message("user", parts=[ToolResult(message.result.call_id, "\n".join(_texts(message.parts)))])
    rest = [part for part in message.parts if not isinstance(part, Text | Image)]
    return Message(message.role, "".join(_texts(message.parts)), rest)


def check_all_shown(model: Model, text: str, pictures: Mapping[str, Image]) -> None:
    if any(label not in text for label in pictures):
        raise LoadstoneError(
            f"The chat template of {model.name} leaves a picture out. Send pictures in the user's own messages."
        )


def segments_of(model: Model, text: str, pictures: Mapping[str, Image], mark: str) -> tuple[Segment, ...]:
    """A layout's text is tokenized with the text around it, as the model's processor would do."""
    if not pictures:
        return (model.encode(text, model.most_counted),)
    parts: list[str | PictureSegment] = []
    for piece in LABEL.split(text):
        if image := pictures.get(piece):
            parts += [one if isinstance(one, str) else PictureSegment(image, one) for one in model.layout(image, mark)]
        else:
            parts.append(piece)
        if sum(len(one) for one in parts if not isinstance(one, str)) > model.most_counted:
            break  # it will be refused, so the other pictures need not be decoded
    segments: list[Segment] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        if not is_text:
            segments += [one for one in run if not isinstance(one, str)]
        elif not segments:
            segments.append(model.encode("".join(map(str, run)), model.most_counted))
        else:  # in the middle of a text, with no BOS and no first space
            tokens = model.encode(LITERAL_MARK + "".join(map(str, run)), model.most_counted)
            segments.append(tokens[model.tokenizer.automatic_bos is not None :])
    return tuple(segments)


def _texts(parts: Iterable[Part]) -> list[str]:
    shown = (part for part in parts if isinstance(part, Text | ToolResult | Image))
    return [text for part in shown if (text := label_of(part) if isinstance(part, Image) else part.text)]
