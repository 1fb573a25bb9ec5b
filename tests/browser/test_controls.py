"""The chat's form controls act alike by mouse, keyboard and touch, and show what is in force."""

import pytest
from playwright.sync_api import expect

from tests.support.chats import add_character
from tests.support.client import wait_until
from tests.support.models import GREETING

pytestmark = [pytest.mark.browser, pytest.mark.no_torch]


def expect_stored(app, **wanted):
    wait_until(lambda: wanted.items() <= app.stored_settings().items())


def test_lists_by_keyboard_and_touch(server, open_app):
    server.load("greeter")
    add_character(server, "Cy", greetings=["Well met."])
    app = open_app(server, has_touch=True)
    page, switcher = app.page, app.page.locator("#model-switcher input")
    expect(switcher).to_have_value("greeter")
    app.choose_by_keys("#model-switcher", "llama.gguf")
    wait_until(lambda: server.info()["model_name"] == "llama.gguf")
    switcher.tap()
    page.get_by_role("option", name="greeter").tap()
    wait_until(lambda: server.info()["model_name"] == "greeter")
    switcher.fill("no such model")
    switcher.press("Enter")
    expect(app.notice).to_contain_text("no such model")
    expect(switcher).to_have_value("greeter")

    app.choose_by_keys("#chat-character", "Cy")
    app.expect_texts(["Well met."])

    page.get_by_text("Parameters").click()
    app.upload("[data-upload=import-presets]", {"Cold.yaml": b"temperature: 0.1", "Hot.yaml": b"temperature: 1.9"})
    expect(page.locator("#preset input")).to_have_value("Cold")
    app.choose_by_keys("#preset", "Hot")
    wait_until(lambda: app.stored_settings()["sampling"].get("temperature") == 1.9)
    page.get_by_label("Use the model's defaults").press("Enter")
    expect_stored(app, sampling={})

    (server.home / "data" / "characters" / "Cy.json").unlink()
    page.reload()
    app.wait_until_ready()
    expect(page.locator("#chat-character input")).to_have_value("Cy (deleted)")
    expect(page.locator("#history")).to_contain_text("character has been deleted")
    expect(app.ask("Hi")).to_contain_text(GREETING)


def test_sliders_and_multiple_choices_by_keyboard(chat_with):
    app = chat_with("greeter")
    page, strength = app.page, app.page.get_by_label("number input for Strength")
    app.ask("Hi")
    app.choose_by_keys("#soft-prompt", "kobold-fp32")
    expect(strength).to_be_visible()
    page.get_by_label("range slider for Strength").press("ArrowLeft")
    expect_stored(app, soft_prompt="kobold-fp32", strength=0.95)
    strength.fill("0.5")
    strength.press("Enter")
    expect_stored(app, strength=0.5)
    strength.fill("")
    strength.press("Tab")
    expect(strength).to_have_value("0.5")

    page.get_by_text("Blend and stack").click()
    app.choose_by_keys("#stacked", "kobold-fp32")
    expect_stored(app, stacked=["kobold-fp32"], strength=0.5)
    page.keyboard.press("Backspace")
    expect_stored(app, stacked=[])

    page.get_by_text("Parameters").click()
    top_k = page.get_by_label("number input for Top-k")
    top_k.fill("500")  # past the slider's end
    top_k.press("Tab")
    wait_until(lambda: app.stored_settings()["sampling"].get("top_k") == 500)
    expect(top_k).to_have_value("500")
    page.locator("#preset input").focus()
    page.keyboard.type("Ho")
    page.keyboard.press("Escape")
    page.get_by_label("Seed", exact=True).first.fill("7")
    page.keyboard.press("Enter")
    expect_stored(app, seed=7)
    expect(page.locator("#preset input")).to_have_value("None")
    assert app.stored_settings()["sampling"]["top_k"] == 500

    notice, seed = page.locator("#settings-notice"), page.get_by_label("Seed", exact=True).first
    for box, refused, in_force in ((strength, "5", "0.5"), (top_k, "-1", "500"), (seed, "seven", "7")):
        box.fill(refused)
        box.press("Enter")
        expect(notice).to_contain_text(refused)
        expect(box).to_have_value(in_force)
    page.locator("#preset input").fill("Tepid")
    page.keyboard.press("Enter")
    expect(page.locator("#preset-notice")).to_contain_text("no preset named 'Tepid'")
    expect(page.locator("#preset input")).to_have_value("None")
    top_k.fill("40")
    top_k.press("Enter")
    expect(page.locator("#chat-settings .problem")).to_have_count(0)
