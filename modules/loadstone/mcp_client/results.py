"""A tool's result, as text and pictures. Whatever is neither is named in the text, so nothing goes missing unsaid."""

import json
from collections.abc import Callable

from mcp import types

from loadstone.errors import LoadstoneError
from loadstone.files import whole_text
from loadstone.generation.hosted_tools import ToolOutput
from loadstone.message import Image
from loadstone.pictures import picture_from_base64

MOST_CHARACTERS = 1_000_000
MOST_PICTURES = 16


def output_of(result: types.CallToolResult, masked: Callable[[str], str]) -> ToolOutput:
    parts = [*map(_part, result.content)]
    texts, images = [one for one in parts if isinstance(one, str)], [one for one in parts if isinstance(one, Image)]
    if not parts and result.structured_content is not None:  # a server should give it as text too
        texts = [json.dumps(result.structured_content, ensure_ascii=False)]
    if len(text := masked(whole_text("\n".join(texts)))) > MOST_CHARACTERS:
        said = f"[Cut here. Of {len(text):,} characters, the first {MOST_CHARACTERS:,} are kept.]"
        text = f"{text[:MOST_CHARACTERS]}\n{said}"
    if len(images) > MOST_PICTURES:
        text += f"\n[Of {len(images)} pictures, the first {MOST_PICTURES} are kept.]"
    return ToolOutput(text if text or images else "[The tool gave no result.]", images[:MOST_PICTURES], result.is_error)


def _part(block: types.ContentBlock) -> str | Image:
    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink():
            return " ".join(filter(None, [f"{block.name}: {block.uri}", block.description]))
        case types.ImageContent():
            return _picture(block.data, block.mime_type)
        case types.EmbeddedResource(resource=types.BlobResourceContents() as file):
            return _picture(file.blob, file.mime_type)
    return _left_out(getattr(block, "mime_type", None))


def _picture(data: str, kind: str | None) -> str | Image:
    try:
        return picture_from_base64(data)
    except LoadstoneError:
        return _left_out(kind)


def _left_out(kind: str | None) -> str:
    return f"[Left out: {kind or 'a file'}, which is neither text nor a PNG, JPEG, WebP or GIF that can be read.]"
