"""Nothing that is typed in the Chat and Characters tabs is lost, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.chats import add_character, picture
from tests.support.client import is_idle, wait_until
from tests.support.models import GREETING
from tests.support.page import EVENTS

pytestmark = [pytest.mark.browser, pytest.mark.no_torch]


def test_each_chat_keeps_its_draft_files_and_system_prompt(chat_with):
    app = chat_with("greeter")
    page, chips = app.page, app.page.locator("#attachments strong")
    system_prompt = page.locator("#system-prompt textarea")
    with app.holding_back("First chat"):
        app.send("First chat")
        page.keyboard.type("and then")
    app.expect_texts(["First chat", GREETING])
    expect(app.draft).to_have_value("and then")
    app.upload("#attach-input", {"notes.txt": b"Tides turn twice."})
    expect(page.locator("#attachments")).to_contain_text("tokens")

    app.new_chat()
    expect(app.draft).to_have_value("")
    expect(chips).to_have_count(0)
    app.draft.fill("Not sent yet")
    system_prompt.fill("Be brief.")
    page.get_by_role("button", name="First chat").press("Enter")
    expect(system_prompt).to_have_value("")
    system_prompt.fill("Be kind.")  # and never left
    page.reload()
    app.wait_until_ready()
    expect(app.draft).to_have_value("and then")
    expect(chips).to_have_text(["notes.txt"])
    expect(system_prompt).to_have_value("Be kind.")

    page.route(EVENTS, lambda route: route.abort() if "and then" in route.request.post_data else route.fallback())
    with page.expect_event("requestfailed"):
        app.draft.press("Enter")
    expect(app.draft).to_have_value("and then")
    page.unroute(EVENTS)
    app.menu(app.ask("When?"), "Details and prompt")
    expect(page.locator("#sheet pre")).to_contain_text(re.compile("Be kind.*Tides turn twice", re.S))
    page.keyboard.press("Escape")
    app.new_chat()
    expect(app.draft).to_have_value("Not sent yet")
    expect(system_prompt).to_have_value("Be brief.")
    app.draft.press("Enter")
    app.expect_texts(["Not sent yet", GREETING])
    assert app.stored_settings()["system_prompt"] == "Be brief."
    app.new_chat()
    expect(system_prompt).to_have_value("")
    expect(app.draft).to_have_value("")


def test_the_model_reads_an_attachment_while_the_message_is_typed(chat_with):
    app = chat_with("greeter")
    with app.page.expect_response(
        lambda one: one.url.endswith("/ui/read-ahead") and one.json()["tokens"] > 100
    ) as asked:
        app.upload("#attach-input", {"log.txt": b"The ferry came late. " * 15})
    wait_until(lambda: is_idle(app.server.info()["worker_pid"]))
    app.ask("When?")
    reply = app.server.http.get("/ui/export").json()["chats"][-1]["messages"][-1]
    assert reply["details"]["cached_tokens"] >= asked.value.json()["tokens"] - 1


def test_an_edit_outlasts_redraws_other_chats_and_a_reload(chat_with):
    app = chat_with("greeter")
    page, editor = app.page, app.page.get_by_label("The message's text")
    app.upload("#attach-input", {"a.txt": b"Cats", "b.txt": b"Dogs"})
    expect(page.locator("#attachments .file").last).to_contain_text("tokens")
    app.ask("Pets").get_by_label("Edit").click()
    editor.fill("Half a thought")
    with app.holding_back("More"):  # the reply is redrawn, as it is no longer the last
        app.send("More")
        editor.press("End")
    expect(app.replies).to_have_count(2)
    page.keyboard.type(", and the rest")
    app.new_chat()
    page.get_by_role("button", name="Pets").click()
    expect(editor).to_have_value("Half a thought, and the rest")
    page.reload()
    app.wait_until_ready()
    expect(editor).to_have_value("Half a thought, and the rest")

    first = page.locator("#history .user").first
    first.get_by_label("Edit").click()
    first.get_by_label("Remove this file").first.press("Enter")
    first.get_by_role("button", name="Save").click()
    expect(first.locator(".version")).to_have_text("2 / 2")
    expect(first.locator(".file strong")).to_have_text(["b.txt"])
    expect(app.draft).to_be_focused()
    expect(editor).to_have_value("Half a thought, and the rest")
    editor.press("Control+Enter")
    app.expect_texts(["Pets", "Half a thought, and the rest", "More", GREETING])
    expect(editor).to_have_count(0)


def test_each_character_keeps_their_unsaved_edits(chat_with, server):
    for name in ("Ada", "Bo"):
        add_character(server, name, description=f"{name} as stored")
    page = (app := chat_with("greeter")).page
    form, cast = page.locator("#character-form"), page.locator("#character-list")
    description, unsaved = form.get_by_label("Description"), form.get_by_text("There are unsaved changes")

    def choose(name):
        cast.get_by_role("button", name=re.compile(f"^{name}")).click()
        expect(form.locator("h2")).to_have_text(name)

    page.click("#characters-tab-button")
    choose("Ada")
    description.fill("A pilot")
    app.choose_by_keys("#character-soft-prompt", "kobold-fp32")
    app.upload("[data-upload=new-picture]", {"ada.png": picture()})
    expect(form.locator("img")).to_be_visible()
    choose("Bo")
    expect(description).to_have_value("Bo as stored")
    description.fill("A mistake")
    page.reload()
    app.wait_until_ready()
    page.click("#characters-tab-button")
    expect(description).to_have_value("A mistake")
    expect(cast.locator("[data-unsaved] strong")).to_have_text(["Ada", "Bo"])
    form.get_by_role("button", name="Discard").click()
    expect(description).to_have_value("Bo as stored")
    expect(unsaved).to_be_hidden()

    choose("Ada")
    expect(form.locator("img")).to_be_visible()
    with app.holding_back("A pilot"):
        page.click("#save-character")
        description.fill("A pilot, and more")
    expect(cast).to_contain_text("A pilot")
    expect(description).to_have_value("A pilot, and more")
    expect(unsaved).to_be_visible()
    saved = server.http.get("/ui/character", params={"id": "Ada"}).json()
    assert (saved["description"], saved["soft_prompt"], bool(saved["picture"])) == ("A pilot", "kobold-fp32", True)


def test_a_draft_and_its_file_outlast_a_restart_and_show_to_nobody_else(start_server, tmp_path, open_app):
    (tmp_path / "users.txt").write_text("ada:a\nbob:b")
    server = start_server(f"--gradio-auth-path={tmp_path}/users.txt", "--model=greeter")
    app = open_app(server, extra_http_headers={"Authorization": "Basic YWRhOmE="})  # ada:a
    page = app.page
    app.upload("#attach-input", {"notes.txt": b"Tides turn twice."})
    expect(page.locator("#attachments")).to_contain_text("tokens")
    page.fill("#system-prompt textarea", "A secret")
    server.kill()
    app.draft.fill("Typed while it was down")
    page.goto("about:blank")
    server.start()

    def come_back_as(credentials):
        page.goto("about:blank")  # an open page would reload itself for the new person, and cut the next step short
        page.context.set_extra_http_headers({"Authorization": f"Basic {credentials}"})
        page.goto(server.url)
        app.wait_until_ready()

    come_back_as("Ym9iOmI=")  # bob:b
    page.click("#draft textarea")
    page.keyboard.type("Mine\n")
    app.expect_texts(["Mine", GREETING])
    expect(page.locator("#system-prompt textarea")).to_have_value("")
    expect(page.locator("#history .file")).to_have_count(0)
    come_back_as("YWRhOmE=")
    expect(page.locator("#system-prompt textarea")).to_have_value("A secret")
    app.draft.press("Enter")
    app.expect_texts(["Typed while it was down", GREETING])
    expect(page.locator("#history .file strong")).to_have_text(["notes.txt"])
