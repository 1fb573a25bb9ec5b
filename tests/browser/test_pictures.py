"""Pictures in the chat, and another app's chats brought in, in Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect

from loadstone.formats.archives import zipped
from tests.support.exports import SILLYTAVERN, TRIP, lines, png
from tests.support.models import GREETING
from tests.support.seeing import quick_smolvlm, word_picture

pytestmark = pytest.mark.browser

QUESTION = "What word is written in this picture?"
GIVE = """([kind, name, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], name, { type: "image/png" }));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  const event = kind === "paste" ? new ClipboardEvent(kind, options) : new DragEvent(kind, options);
  document.querySelector("#draft textarea").dispatchEvent(event);
}"""


def expect_word_read_and_then_cached(app):
    expect(app.ask(QUESTION).locator(".body")).to_contain_text(re.compile("harbour", re.IGNORECASE))
    cost = int(app.page.locator("#history .file.picture span").inner_text().split()[0])
    app.ask("What colour is it?")
    messages = app.server.http.get("/ui/export").json()["chats"][-1]["messages"]
    first, second = (one["details"]["cached_tokens"] for one in messages[1::2])
    assert first < 64 <= cost < second  # SmolVLM makes 64 tokens of a picture, and puts a few around them


def test_smolvlm_reads_a_picture_that_waited_in_the_draft_and_again_on_llama_cpp(chat_with, server):
    quick_smolvlm(server.models / "smolvlm")
    app, word = chat_with("greeter"), word_picture("HARBOUR").data
    page, chips, warnings = app.page, app.page.locator("#attachments .file"), app.page.locator("#attachment-warnings")
    page.evaluate(GIVE, ["paste", "word.png", [*word]])
    page.evaluate(GIVE, ["drop", "plain.png", [*png()]])
    expect(chips.locator("img")).to_have_count(2)
    expect(warnings).to_contain_text("greeter cannot see")
    app.send(QUESTION)
    expect(app.notice).to_contain_text("greeter cannot take pictures")
    page.reload()
    app.wait_until_ready()
    expect(app.draft).to_have_value(QUESTION)
    chips.last.get_by_label("Remove this file").press("Enter")

    assert server.load("smolvlm", loader="fp32")["runtime"] == "torch"
    expect(chips).to_have_text([re.compile(r"word\.png\s*\d+ tokens")])
    expect(warnings).to_be_empty()
    page.get_by_text("Parameters").click()
    page.get_by_label("number input for Temperature").fill("0")
    page.get_by_label("Longest reply").fill("12")
    expect_word_read_and_then_cached(app)
    page.locator("#history .file.picture").press("Enter")
    expect(page.locator("#sheet img")).to_have_js_property("naturalWidth", 512)
    page.keyboard.press("Escape")

    assert server.load("smolvlm", loader="auto")["runtime"] == "ggml"
    app.new_chat()
    page.get_by_label("number input for Temperature").fill("0")
    page.get_by_label("Longest reply").fill("12")
    with page.expect_file_chooser() as chooser:
        page.click("#attach")
    chooser.value.set_files({"name": "word.png", "mimeType": "image/png", "buffer": word})
    expect(chips).to_contain_text("tokens")
    expect_word_read_and_then_cached(app)


def test_chatgpts_export_brings_its_pictures_and_a_model_that_cannot_see_carries_it_on(chat_with):
    app = chat_with("greeter")
    page, state = app.page, app.page.locator("#import-state")
    app.menu(page.locator("#chat-tools"), "Import chats")
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Enter")
    export = zipped({"conversations.json": json.dumps([TRIP]).encode(), "file-Map1-map.png": png(size=(77, 30))})
    chooser.value.set_files({"name": "export.zip", "mimeType": "application/zip", "buffer": export})
    expect(state).to_contain_text(re.compile("Imported 1 chat.*not in the export", re.S))
    expect(page.locator("#history .file.missing").first).to_contain_text("plan.pdf")
    expect(page.locator("#history .file.picture img")).to_have_js_property("naturalWidth", 77)
    state.get_by_label("Dismiss").press("Enter")
    expect(state).to_be_empty()
    expect(app.draft).to_be_focused()
    expect(app.ask("And then?")).to_contain_text(re.compile(f"{re.escape(GREETING)}.*picture", re.S))
    app.upload("#import-files", {"export.zip": export, "ada.jsonl": lines(SILLYTAVERN)})
    expect(state).to_contain_text("Imported 1 chat. 1 chat was here already.")
