"""Chats, the files that go into them, and extensions that act on them."""

import base64
import io
import json
import textwrap

from PIL import Image, PngImagePlugin

from loadstone.chat.cards import Characters
from loadstone.chat.characters import Character
from tests.support import models
from tests.support.client import wait_until
from tests.support.data import edit_json

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}[assistant]"


def answer(shared, chat_id):
    wait_until(lambda: shared.chats.reply_in(chat_id) is None, 90)
    return shared.chats.store.thread(chat_id)[-1]


def prompt_of(shared, chat_id):
    return shared.chats.store.trace(answer(shared, chat_id).id).prompt


def texts(store, chat_id):
    return [message.content for message in store.thread(chat_id)]


def with_template(folder, script, template=TURNS, **options):
    models.scripted(folder, script, **options)
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    edit_json(folder / "tokenizer_config.json", chat_template=template)


def add_character(server, name, **fields):
    return Characters(server.home / "data" / "characters").save(Character(name, **fields))


def picture(**chunks):
    """A PNG. Each chunk is a card, written by Pillow."""
    info = PngImagePlugin.PngInfo()
    for keyword, card in chunks.items():
        info.add_text(keyword, base64.b64encode(json.dumps(card).encode()).decode())
    Image.new("RGB", (600, 900), "teal").save(written := io.BytesIO(), "PNG", pnginfo=info)
    return written.getvalue()


def pdf(*pages, **options):
    """Each page is its text, or the bytes of a picture that fills it."""
    from reportlab.lib.utils import ImageReader
    from reportlab.pdfgen.canvas import Canvas

    canvas = Canvas(written := io.BytesIO(), **options)
    for page in pages:
        if isinstance(page, bytes):
            canvas.drawImage(ImageReader(io.BytesIO(page)), 0, 0, 595, 842)
        else:
            canvas.drawString(72, 720, page)
        canvas.showPage()
    canvas.save()
    return written.getvalue()


def write_extension(home, name, source):
    """A script that uses `extension` gets one made for it."""
    (folder := home / "extensions" / name).mkdir(parents=True)
    source = textwrap.dedent(source)
    start = (
        "from loadstone.extension import *\nextension = Extension()\n"
        if "@extension." in source and "Extension(" not in source
        else ""
    )
    (folder / "script.py").write_text(start + source)
    return folder
