"""Small copies of pictures, for the page."""

import io
import threading

import PIL.Image
from PIL import ImageOps

from loadstone.chat.store.chats import ChatStore
from loadstone.message import Image
from loadstone.pictures import as_rgb, opened

_SIDE = 480  # pixels: twice what the page shows, for dense screens
_decoding = threading.Lock()  # a page asks for many at once, and a large one takes hundreds of megabytes


def shrunk(data: bytes, side: int, name: str = "The picture", *, on_white: bool = False) -> bytes:
    """As WebP. It is drawn anew, so nothing of the file but its pixels is in it."""
    with _decoding, opened(data, name) as picture:
        picture.draft(None, (side, side))
        upright = as_rgb(Image(data)) if picture.mode.startswith("I") else ImageOps.exif_transpose(picture)
        small = upright.convert("RGBA")
        small.thumbnail((side, side))
    if on_white:  # as a model sees what is transparent
        small = PIL.Image.alpha_composite(PIL.Image.new("RGBA", small.size, "white"), small)
    small.save(written := io.BytesIO(), "WEBP", quality=85)
    return written.getvalue()


def stored_thumbnail(store: ChatStore, digest: str) -> bytes:
    """It is made when it is first asked for, so an import need not."""
    with store.database.transaction() as db:
        row = db.execute("SELECT thumbnail FROM pictures WHERE digest = ?", (digest,)).fetchone()
    if row and row[0]:
        return bytes(row[0])
    thumbnail = shrunk(store.pictures.get(digest).data, _SIDE, on_white=True)
    with store.database.transaction() as db:
        db.execute("UPDATE pictures SET thumbnail = ? WHERE digest = ?", (thumbnail, digest))
    return thumbnail
