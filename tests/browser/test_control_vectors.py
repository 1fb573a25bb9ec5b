"""From two descriptions to a chat that is steered by a slider."""

import gguf
import pytest
from playwright.sync_api import expect

from tests.runtimes.test_prefixes import load
from tests.support import models
from tests.support.adapters import with_prefix
from tests.support.client import wait_until

pytestmark = [pytest.mark.browser, pytest.mark.no_torch]


def test_make_one_and_steer_a_chat_with_it(server, open_app):
    folder = models.random_model(server.models / "four", "llama", num_hidden_layers=4)
    with_prefix(load(folder), server.home / "softprompts" / "deep")
    server.load("four", loader="llama.cpp", threads=1)
    app = open_app(server)
    page, made = app.page, app.page.locator("#made-vector")
    page.click("#studio-tab-button")
    expect(page.locator("#vector-model input")).to_have_value("four")
    page.get_by_label("Call it").fill("mood")
    page.get_by_label("Toward").fill("<b>glad</b>")
    page.click("#make-vector")
    expect(made).to_contain_text("two different descriptions")
    page.get_by_label("Away from").fill("sad")
    page.get_by_label("Call it").press("Enter")
    expect(made).to_contain_text("Saved as mood", timeout=60_000)
    expect(made.locator("dd")).to_have_count(3)
    page.locator("#library").get_by_role("button", name="mood").click()
    expect(page.locator("#soft-prompt-details")).to_contain_text("Toward “<b>glad</b>”")
    with page.expect_download() as download:
        page.get_by_text("Download for llama.cpp").click()
    assert [one.name for one in gguf.GGUFReader(download.value.path()).tensors if one.data.any()] == [
        "direction.1",
        "direction.2",
    ]

    made.get_by_role("button", name="Chat with it").click()
    strength, steering = (page.get_by_label(f"number input for {name}") for name in ("Strength", "Steering"))
    expect(steering).to_be_visible()
    expect(steering).to_have_value("1")
    expect(strength).to_be_hidden()
    page.get_by_label("range slider for Steering").press("Home")
    page.get_by_text("Parameters").click()
    page.get_by_label("Longest reply").first.fill("4")
    expect(app.ask("Hi").locator(".figures")).to_contain_text("mood at strength -2")

    app.choose("#soft-prompt", "peft")
    expect(steering).to_be_hidden()
    strength.fill("0.5")
    page.click("#blend-and-stack button")
    app.choose("#stacked", "mood")
    steering.fill("-0.75")
    steering.press("Enter")
    wait_until(lambda: app.stored_settings()["strengths"] == {"mood": -0.75})
    page.reload()
    app.wait_until_ready()
    expect(steering).to_have_value("-0.75")
    expect(app.ask("Again").locator(".figures")).to_contain_text("peft at strength 0.5 + mood at strength -0.75")
    app.choose("#soft-prompt", "deep")
    expect(strength).to_be_hidden()
    expect(app.ask("Once more").locator(".figures")).to_contain_text("deep + mood at strength -0.75")
