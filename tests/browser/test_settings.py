"""Moving in from Ollama, and the Settings tab, in Chromium."""

import re
import shutil

import httpx2
import pytest
from playwright.sync_api import expect

from tests.support.chats import write_extension
from tests.support.client import wait_until
from tests.support.ollama import running_ollama

pytestmark = [pytest.mark.browser, pytest.mark.no_torch]
PANEL = "import gradio as gr\ndef ui(): gr.Button('Ping').click(lambda: (yield 'Pong'), None, gr.Textbox(label='Echo'))"


def test_from_a_store_that_ollama_wrote_to_a_server_that_is_shared(start_server, open_app, tmp_path, zoo):
    def press(name, role="button"):
        page.get_by_role(role, name=name, exact=True).press("Enter")

    def fill_in(*texts):
        """From the field that has the focus, by keyboard."""
        for number, text in enumerate(texts, 1):
            page.keyboard.type(text)
            page.keyboard.press("Tab" if texts[number:] else "Enter")

    with running_ollama(tmp_path) as ollama:
        ollama.create("pirate", f"FROM {zoo / 'llama.gguf'}\nSYSTEM You are a pirate.\nPARAMETER num_predict 6")
    write_extension(tmp_path, "ping", PANEL)
    server = start_server("--no-starter", zoo=None)
    app = open_app(server)
    page = app.page
    page.on("dialog", lambda dialog: dialog.accept())

    page.click("#models-tab-button")
    press("Use it from Ollama")
    expect(page.locator("#models-tab").get_by_text("pirate:latest").first).to_be_visible()
    page.click("#chat-tab-button")
    app.switch_to("pirate:latest")
    app.menu(app.ask("Ahoy"), re.compile("prompt", re.I))
    expect(page.locator("#sheet")).to_contain_text(re.compile(r"system\s+You are a pirate\..*Ahoy", re.S))
    page.keyboard.press("Escape")

    page.click("#settings-tab-button")
    (tmp_path / "more").mkdir()
    for name in ("a.gguf", "z.gguf"):
        shutil.copy(zoo / "llama.gguf", tmp_path / "more" / name)
    page.locator("#settings-page").get_by_label("Folder", exact=True).focus()
    fill_in(str(tmp_path / "more"))
    for name, chosen in (("model", "pirate:latest"), ("target", "@current")):
        expect(listed := page.locator(f"#settings-page select[name={name}]")).to_contain_text("z.gguf")
        expect(listed).to_have_value(chosen)
    page.get_by_role("radio", name="OpenAI").press("ArrowRight")
    expect(page.locator(".snippet")).to_contain_text(f'Anthropic(base_url="{server.url}"')
    expect(page.get_by_role("radio", name="Anthropic")).to_be_focused()
    press("Copy the address")
    app.expect_copied(f"{server.url}/v1")
    page.get_by_placeholder("gpt-*").focus()
    fill_in("pirate")
    expect(page.get_by_role("alert")).to_contain_text("a model's own name goes before any alias")
    page.get_by_placeholder("gpt-*").fill("")
    fill_in("<b>claude-*")
    press("Remove <b>claude-*")
    expect(page.get_by_role("heading", name="Aliases")).to_be_focused()
    page.get_by_role("combobox", name="Unload idle models").select_option(label="After 1 hour")
    wait_until(lambda: '"idle_seconds": 3600' in (tmp_path / "data" / "preferences.json").read_text())

    press("Turn on sign-in")
    fill_in("ada", "correct horse", "correct horse")
    expect(page.locator("#signed-in")).to_have_text("ada")
    press("Add user")
    fill_in("bob", "battery staple", "battery stable")
    expect(page.locator("#sheet")).to_contain_text("The two passwords differ.")
    page.get_by_label("The same again").fill("")
    fill_in("battery staple")
    press("Make administrator bob")
    expect(page.get_by_role("button", name="Make user bob")).to_be_focused()
    press("Make a key")
    key = {"Authorization": f"Bearer {page.locator('#sheet code').inner_text()}"}
    assert [httpx2.get(f"{server.url}/v1/models", headers=one, trust_env=False).status_code for one in (key, {})] == [
        200,
        401,
    ]
    page.keyboard.press("Escape")

    # The page is built again, with the panel, and reloads.
    page.click("#extensions-tab-button")
    press("ping", "switch")
    page.locator(".extension-panel").wait_for(state="attached")
    expect(page.get_by_role("switch", name="ping")).to_be_checked()
    page.click("#chat-tab-button")
    expect(app.replies).to_have_count(1)  # the chat from before the sign-in
    page.locator(".extension-panel").get_by_role("button").first.click()
    page.get_by_role("button", name="Ping", exact=True).click()
    expect(page.get_by_label("Echo")).to_have_value("Pong")

    # What she has made under her name stays in sight when the sign-in goes.
    page.click("#parameters > button")
    page.click("#save-preset")
    fill_in("Hers")
    wait_until(lambda: [*tmp_path.glob("data/presets/people/*/Hers*")])
    page.click("#settings-tab-button")
    press("Remove bob")
    expect(page.get_by_role("button", name="Turn off sign-in")).to_be_visible()
    press("Turn off sign-in")
    expect(page.get_by_role("button", name="Turn on sign-in")).to_be_visible()
    page.click("#chat-tab-button")
    expect(app.replies).to_have_count(1)
    page.click("#parameters > button")
    app.choose("#preset", "Hers")
