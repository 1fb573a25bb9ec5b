"""Pictures as users send them: checked, and decoded the way that a viewer would show them."""

import base64
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import PIL.Image
from PIL import ImageOps

from loadstone.errors import BadFileError, TooLargeError
from loadstone.message import Image

MOST_PIXELS = 64_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_PNG = b"\x89PNG\r\n\x1a\n"


def read_picture(data: bytes, name: str = "The picture") -> Image:
    """Raises unless it is a whole picture. Its bytes are kept as they are, but for a PNG's damaged extras."""
    data = _without_damaged_extras(data) if data.startswith(_PNG) else data
    with opened(data, name) as picture:
        picture.draft(None, (1, 1))  # a JPEG is then read to its end, but at an eighth of its size
        picture.load()
    return Image(data)


def _without_damaged_extras(png: bytes) -> bytes:
    """Browsers pass over an optional chunk, such as a colour profile, whose checksum is wrong. Pillow refuses all."""
    kept, at = [_PNG], len(_PNG)
    while at + 12 <= len(png) and png[at + 4 : at + 8].isalpha() and png[at + 4 : at + 8] != b"IDAT":
        chunk = png[at : at + 12 + int.from_bytes(png[at : at + 4])]
        if chunk[4:5].isupper() or zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:]):
            kept.append(chunk)
        at += len(chunk)
    return b"".join([*kept, png[at:]])


def picture_from_base64(text: str, name: str = "The picture") -> Image:
    """Plain base64, or a data URL."""
    if text[:5].lower() == "data:":
        text = text.partition(",")[2]
    elif "://" in text[:16]:
        raise BadFileError(f"{name} is given by its address, and Loadstone fetches none. Send its data, in base64.")
    try:
        data = base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise BadFileError(f"{name} is not valid base64. Send the file's bytes in base64, or as a data URL.") from None
    return read_picture(data, name)


def media_type(image: Image) -> str:
    with opened(image.data) as picture:
        return "image/jpeg" if picture.format == "MPO" else f"image/{picture.format}".lower()  # phones write MPO


def data_url(image: Image) -> str:
    return f"data:{media_type(image)};base64,{base64.b64encode(image.data).decode()}"


def as_rgb(image: Image) -> PIL.Image.Image:
    """Upright, and on white where it is transparent. Of an animation, the first frame."""
    with opened(image.data) as picture:
        upright = ImageOps.exif_transpose(picture)
        if upright.mode.startswith("I"):  # 16-bit grey, which a plain conversion would clip to white
            upright = upright.convert("I").point(lambda level: level / 257)
        if not upright.has_transparency_data:
            return upright.convert("RGB")
        white = PIL.Image.new("RGBA", upright.size, "white")
        return PIL.Image.alpha_composite(white, upright.convert("RGBA")).convert("RGB")


@contextmanager
def opened(data: bytes, name: str = "The picture") -> Iterator[PIL.Image.Image]:
    """Only its header has been read, and its size is within the limit."""
    try:
        with PIL.Image.open(io.BytesIO(data), formats=FORMATS) as picture:
            if picture.width * picture.height > MOST_PIXELS:
                raise PIL.Image.DecompressionBombError
            yield picture
    except PIL.Image.DecompressionBombError:
        raise TooLargeError(f"{name} has more than {MOST_PIXELS:,} pixels. Use a smaller picture.") from None
    except (OSError, ValueError, SyntaxError, EOFError):
        raise BadFileError(f"{name} is not a whole PNG, JPEG, WebP or GIF picture. Save it again as one.") from None
