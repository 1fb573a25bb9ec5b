"""The documents extension's panel, and a project's documents in a reply, in Chromium."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.chats import pdf
from tests.support.encoders import MINILM, MINUTES, link_model, write_bert_gguf
from tests.support.models import GREETING

pytestmark = [pytest.mark.browser, pytest.mark.no_torch]
KEY = "The spare key is under the <i>blue</i> flowerpot."


def test_documents_from_their_upload_to_the_sources_of_a_reply(start_server, open_app, hub, tmp_path):
    (published := tmp_path / "published").mkdir()
    write_bert_gguf(published / "minilm.gguf", link_model(tmp_path, MINILM), "MEAN")
    hub.publish("org/embedder", published)
    hub.fault = "stall"
    (tmp_path / "settings.json").write_text(json.dumps({"documents-model": "org/embedder"}))
    flags = f"--settings={tmp_path / 'settings.json'}", "--extensions", "documents"
    server = start_server(*flags, environment=hub.environment)
    server.load("greeter", context_length=2048)
    app = open_app(server)
    page, rows = app.page, app.page.locator("#documents-list li")

    page.get_by_role("button", name="Documents").click()
    files = {"wifi.pdf": pdf("The password for the office wireless network is marmalade42."), "a&b.txt": b"Hello."}
    app.upload(".extension-panel input[type=file]", files | {"photo.jpg": b"\xff\xd8\0\0"})
    expect(page.locator("#model-line progress[value]")).to_be_visible()
    expect(page.locator("#model-line")).to_contain_text("org/embedder")
    hub.fault = None
    hub.released.set()
    expect(rows).to_contain_text(["photo.jpg is not a kind of file", "a&b.txt1 passage", "wifi.pdf1 passage"])
    expect(app.ask("What is the wifi password?").get_by_role("listitem").first).to_contain_text("wifi.pdf: “The pass")
    page.get_by_role("button", name="Remove wifi.pdf").press("Enter")
    expect(rows).to_have_count(2)
    expect(page.get_by_role("button", name="Add files")).to_be_focused()
    expect(app.ask("What is the wifi password?").locator(".body")).to_have_text(GREETING)
    assert len([*(tmp_path / "data" / "extensions" / "documents" / "cache").iterdir()]) == 1

    page.get_by_role("button", name="New project").click()
    page.locator("#sheet input").fill("House")
    page.keyboard.press("Enter")
    app.upload("#add-documents", {"<b>minutes.txt": f"{MINUTES}\n\n{KEY}".encode()})
    expect(page.locator("#project-page .documents")).to_contain_text("<b>minutes.txt")
    app.send("I am locked out. Where is the other key hidden?")
    passages = app.replies.locator(".passages")
    expect(passages.locator("summary")).to_have_text("1 passage from <b>minutes.txt")
    passages.locator("summary").press("Enter")
    expect(passages.get_by_text(KEY)).to_be_visible()
    assert server.info()["model_name"] == "greeter"
