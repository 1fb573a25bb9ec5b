"""The pages of a PDF that are pictures, and have no text to read. Only the process that reads a document calls this."""

import io
from collections.abc import Sequence

from loadstone.message import Image

_LONGEST_SIDE = 1600  # pixels: about 140 to the inch on A4, at which small print can be read
_LONGEST_STAMP = 80  # characters, such as the name that a scanner's app puts on each page


def scanned_pages(data: bytes, texts: Sequence[str]) -> list[int]:
    """Their indexes. `texts` is what each page has of text. A blank page is none of them."""
    import pypdfium2

    if all(len(text) > _LONGEST_STAMP for text in texts):
        return []

    def is_scan(page: pypdfium2.PdfPage, text: str) -> bool:
        if not text:
            return next(page.get_objects(), None) is not None
        boxes = (image.get_bounds() for image in page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]))
        half = page.get_width() * page.get_height() / 2
        return any((right - left) * (top - bottom) > half for left, bottom, right, top in boxes)

    with pypdfium2.PdfDocument(data) as document:
        return [at for at, text in enumerate(texts) if len(text) <= _LONGEST_STAMP and is_scan(document[at], text)]


def drawn_pages(data: bytes, indexes: Sequence[int]) -> list[Image]:
    import pypdfium2

    images = []
    with pypdfium2.PdfDocument(data) as document:
        for page in (document[at] for at in indexes):
            drawn = page.render(scale=_LONGEST_SIDE / max(page.get_size())).to_pil()
            drawn.convert("RGB").save(written := io.BytesIO(), "JPEG", quality=88)
            images.append(Image(written.getvalue()))
    return images
