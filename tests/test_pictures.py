"""Pictures as people really save them."""

import base64
import random
import struct
import zlib

import numpy as np
import PIL.Image
import pytest

from loadstone.errors import BadFileError, TooLargeError
from loadstone.message import Image, Message, Text, ToolResult
from loadstone.pictures import as_rgb, data_url, picture_from_base64, read_picture
from tests.support.seeing import as_image

RED, WHITE = (255, 0, 0), (255, 255, 255)


def flag(mode="RGB", right=WHITE):
    """Red on the left."""
    picture = PIL.Image.new(mode, (32, 16), right)
    picture.paste(RED, (0, 0, 16, 16))
    return picture


def turned():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # a viewer turns it clockwise
    return as_image(flag().rotate(90, expand=True), "JPEG", exif=exif)


SAVED = {
    "png": lambda: as_image(flag()),
    "jpeg": lambda: as_image(flag(), "JPEG"),
    "cmyk": lambda: as_image(flag().convert("CMYK"), "JPEG"),
    "turned": turned,
    "webp": lambda: as_image(flag(), "WEBP"),
    "transparent": lambda: as_image(flag("RGBA", (0, 0, 0, 0))),
    "transparent gif": lambda: as_image(flag("RGBA", (0, 0, 0, 0)), "GIF"),
    "animated": lambda: as_image(flag(), "GIF", save_all=True, append_images=[flag(right=RED)]),
}


@pytest.mark.parametrize("kind", SAVED)
def test_each_looks_as_in_a_viewer(kind):
    image = picture_from_base64(data_url(read_picture(SAVED[kind]().data)))
    shown = as_rgb(image)
    assert (shown.size, shown.mode) == ((32, 16), "RGB")
    assert np.allclose([shown.getpixel((4, 8)), shown.getpixel((28, 8))], [RED, WHITE], atol=12)


def test_16_bits_of_grey_are_scaled():
    grey = PIL.Image.fromarray(np.full((4, 4), 128 * 257, np.uint16))
    assert as_rgb(as_image(grey)).getpixel((0, 0)) == (128, 128, 128)


def test_too_many_pixels_are_refused_by_the_header():
    header = b"IHDR" + struct.pack(">IIBBBBB", 9000, 9000, 8, 2, 0, 0, 0)
    data = as_image(flag()).data
    with pytest.raises(TooLargeError, match="64,000,000 pixels"):
        read_picture(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.parametrize("kind", SAVED)
def test_a_damaged_one_is_refused_or_can_be_shown(kind):
    whole, chance, refused = SAVED[kind]().data, random.Random(0), 0
    for _ in range(60):
        data = bytearray(whole[: chance.choice([len(whole), chance.randrange(1, len(whole))])])
        data[chance.randrange(len(data))] = chance.randrange(256)
        try:
            image = read_picture(bytes(data))
        except (BadFileError, TooLargeError):
            refused += 1
        else:
            assert as_rgb(image).mode == "RGB"
    assert refused > 10


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("https://example.com/cat.png", "fetches none"),
        ("data:image/png;base64,%%%", "not valid base64"),
        (base64.b64encode(b"<svg/>").decode(), "not a whole PNG"),
    ],
)
def test_what_is_no_picture(text, words):
    with pytest.raises(BadFileError, match=words):
        picture_from_base64(text)


def test_a_hook_that_rewrites_the_text_keeps_the_pictures():
    one, two = Image(b"1"), Image(b"2")
    message = Message("user", parts=[one, Text("a"), two, Text("b")])
    assert message.with_content("ab") == message
    assert message.with_content("c").parts == (one, Text("c"), two)
    assert Message("user", parts=[ToolResult("1", "a"), one]).with_content("b").parts == (ToolResult("1", "b"), one)
