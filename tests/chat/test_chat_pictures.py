"""Pictures and scans in a chat, from the draft to the model."""

import io
from dataclasses import replace

import PIL.Image
import pytest

from loadstone.chat.attachments import attach, read_attachment, recount, warning
from loadstone.chat.thumbnails import shrunk
from loadstone.chat.variants import Variant
from loadstone.errors import BadFileError, LoadstoneError, TooLargeError
from loadstone.pictures import as_rgb
from loadstone.settings import Limits
from tests.support.chats import answer, pdf
from tests.support.client import wait_until
from tests.support.exports import png
from tests.support.seeing import as_image, blotches, seeing_model

SHORT = {"max_tokens": 4, "seed": 1}


def test_a_pdfs_scanned_pages_go_in_as_pictures_and_none_is_dropped_in_silence():
    scan, mixed = pdf(png("red"), "", png("blue")), pdf("One", png("red"))
    file, pages, _ = read_attachment("scan.pdf", scan, Limits(), sees=False)
    colours = [tuple(round(level / 255) for level in as_rgb(page).getpixel((500, 800))) for page in pages]
    assert (file.text, file.pictures, colours) == ("", [page.digest for page in pages], [(1, 0, 0), (0, 0, 1)])
    file, pages, remark = read_attachment("mixed.pdf", mixed, Limits(), sees=True)
    assert (file.text, len(pages), remark.endswith("go in as pictures: 2.")) == ("One", 1, True)
    with pytest.raises(TooLargeError, match=r"2 scanned pages.*scanned_pages"):
        read_attachment("scan.pdf", scan, replace(Limits(), scanned_pages=1), sees=True)


@pytest.mark.parametrize(("name", "data"), [("cut", png()[:60]), ("a.png", b"<script>"), ("a.heic", b"\0\0\0 ftyp")])
def test_what_is_no_whole_picture_is_refused_as_one(name, data):
    with pytest.raises(BadFileError, match="not a whole PNG"):
        read_attachment(name, data, Limits(), sees=True)


def test_a_thumbnail_is_upright_and_holds_nothing_but_pixels():
    exif = PIL.Image.Exif()
    exif[0x0112], exif[0x010E] = 6, "where it was taken"  # turned by a quarter, and a description
    small = shrunk(as_image(PIL.Image.new("CMYK", (2000, 1000)), "JPEG", exif=exif).data, 100)
    assert (PIL.Image.open(io.BytesIO(small)).size, b"where" in small) == ((50, 100), False)
    clear = shrunk(as_image(PIL.Image.new("RGBA", (9, 9))).data, 100, on_white=True)
    assert PIL.Image.open(io.BytesIO(clear)).convert("RGBA").getpixel((4, 4)) == (255, 255, 255, 255)


def test_pictures_reach_a_model_that_sees_and_are_refused_whole_by_one_that_does_not(shared):
    seeing_model(shared.settings.model_dirs[0] / "seer", "idefics3")
    shared.models.load("greeter")
    chats, store, blind = shared.chats, shared.chats.store, shared.models.current
    drafts = [attach(store, f"{seed}.png", blotches(90, 60, seed).data, Limits(), blind) for seed in range(2)]
    files = [file for _, file, _ in drafts]
    assert "greeter cannot see" in warning(files[0], blind)
    for variants in ([], [Variant("seer"), Variant("greeter")], [Variant("seer"), Variant("endless")]):
        with pytest.raises(LoadstoneError, match=r"(greeter|endless) cannot take pictures"):
            chats.send(None, "What?", {}, files, variants)
    assert store.recent(9) == []

    model = shared.models.load("seer")
    files = [recount(store, file_id, model) for file_id, _, _ in drafts]
    chat_id = chats.send(None, "What?", SHORT, files)
    store.draft_files.remove(file_id for file_id, _, _ in drafts)
    both, asked = answer(shared, chat_id).details["prompt_tokens"], store.thread(chat_id)[0]
    chats.regenerate(chat_id, {})
    assert answer(shared, chat_id).details["prompt_tokens"] == both
    chats.resend(chat_id, {}, asked.id, "What?", removed=[0])
    assert both - answer(shared, chat_id).details["prompt_tokens"] == pytest.approx(files[0].tokens, abs=1)
    assert (files[0].tokens > 10, warning(files[0], model)) == (True, "")

    compared = chats.send(None, "What?", SHORT, files, [Variant(soft_prompt=""), Variant()])
    wait_until(lambda: chats.reply_in(compared) is None, 90)
    sides = map(store.message, store.thread(compared)[-1].versions)
    assert [one.details["prompt_tokens"] for one in sides] == [both, both]

    shared.models.load("greeter")
    before = store.thread(chat_id)
    with pytest.raises(LoadstoneError, match="greeter cannot take pictures"):
        chats.resend(chat_id, {}, before[0].id, "And now?")
    assert store.thread(chat_id) == before
    reply = answer(shared, chats.send(chat_id, "Never mind the picture", {}))
    assert (reply.status, reply.details["unseen_pictures"]) == ("done", 1)
