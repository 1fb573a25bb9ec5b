"""Characters, presets and the notebook, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.chats import picture
from tests.support.models import GREETING

pytestmark = [pytest.mark.browser, pytest.mark.no_torch]


def test_make_a_character_and_talk_to_them(chat_with):
    app = chat_with("greeter")
    page, form = app.page, app.page.locator("#character-form")
    page.click("#characters-tab-button")
    form.get_by_label("Description").fill("A <b>pilot</b>.")
    page.click("#save-character")
    expect(form).to_contain_text("Give the character a name")
    form.get_by_label("Name", exact=True).fill("Ada & <Co>")
    form.get_by_label("Greeting").fill("I am {{char}}.")
    app.choose("#character-soft-prompt", "kobold-fp32")
    app.upload("[data-upload=new-picture]", {"ada.png": picture()})
    expect(form.locator("img")).to_be_visible()
    page.click("#save-character")
    page.get_by_label("Chat with Ada").click()
    app.expect_texts(["I am Ada & <Co>."])
    expect(page.locator(".speaker img")).to_have_js_property("naturalWidth", 256)
    reply = app.ask("Hi")
    expect(reply.locator(".figures")).to_contain_text("soft prompt kobold-fp32")
    app.menu(reply, "Details and prompt")
    expect(page.locator("#sheet pre")).to_contain_text("A <b>pilot</b>.")


def test_import_a_card_choose_it_in_a_new_chat_and_delete_it(chat_with):
    app = chat_with("greeter")
    page = app.page
    page.click("#characters-tab-button")
    card = picture(chara={"data": {"name": "Bo", "first_mes": "One", "alternate_greetings": ["Two"]}})
    app.upload("[data-upload=import-cards]", {"bo.png": card, "cat.png": picture()})
    expect(page.locator("#character-list-notice")).to_contain_text(
        re.compile("1 character.*cat.png is a picture", re.S)
    )
    page.locator("#character-form").get_by_role("button", name="Delete").click()
    expect(page.get_by_label("Chat with Bo")).to_have_count(0)
    page.locator("#character-list-notice").get_by_role("button", name="Undo").click()
    expect(page.get_by_label("Chat with Bo")).to_be_visible()
    page.click("#chat-tab-button")
    app.choose("#chat-character", "Bo")
    page.get_by_label("Next version").click()
    app.expect_texts(["Two"])


def test_presets(chat_with):
    app = chat_with("greeter")
    page, temperature = app.page, app.page.get_by_label("number input for Temperature")
    page.get_by_text("Parameters").click()
    app.upload("[data-upload=import-presets]", {"Wild.yaml": b"temperature: 1.3\ndry_multiplier: 0.8\ntfs: 0.9"})
    expect(page.locator("#preset-notice")).to_contain_text("no effect here: tfs")
    expect(temperature).to_have_value("1.3")
    temperature.fill("0.2")
    page.click("#save-preset")
    page.get_by_role("textbox", name="Name the preset").fill("../x")
    page.keyboard.press("Enter")
    expect(page.locator("#preset input")).to_have_value("../x")
    app.choose("#preset", "Wild")
    expect(temperature).to_have_value("1.3")
    app.choose("#preset", "../x")
    expect(temperature).to_have_value("0.2")
    app.menu(app.ask("Hi"), "Details and prompt")
    expect(page.locator("#sheet dl")).to_contain_text("temperature 0.2, dry_multiplier 0.8")


def test_the_notebook(start_server, open_app):
    server = start_server("--notebook", "--model=greeter")
    page = open_app(server).page
    text = page.get_by_label("Notebook", exact=True).and_(page.locator("textarea"))
    expect(page.locator("#notebook-count")).to_contain_text("0 tokens of 8,192")
    text.fill("Say: ")
    text.press("Control+Enter")
    expect(text).to_have_value(f"Say: {GREETING}")
    usage = server.http.post("/v1/completions", json={"prompt": f"Say: {GREETING}", "max_tokens": 0}).json()["usage"]
    expect(page.locator("#notebook-count")).to_contain_text(f"{usage['prompt_tokens']} tokens")
    page.click("#notebook-undo")
    expect(text).to_have_value("Say: ")
    page.click("#notebook-redo")
    expect(text).to_have_value(f"Say: {GREETING}")

    server.load("endless")
    page.get_by_label("New tokens").fill("8000")
    page.click("#notebook-continue")
    expect(text).to_have_value(re.compile("tick tock"))
    page.reload()
    page.click("#notebook-stop")
    expect(page.locator("#notebook-continue")).to_be_visible()
    expect(text).to_have_value(re.compile(f"^Say: {GREETING}( tick tock)+( tick)?$"))
    page.click("#notebook-undo")
    expect(text).to_have_value(f"Say: {GREETING}")
