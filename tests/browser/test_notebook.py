"""The Notebook tab loses nothing that is typed."""

import pytest
from playwright.sync_api import expect

from tests.support.client import wait_until

pytestmark = [pytest.mark.browser, pytest.mark.no_torch]


@pytest.fixture
def open_notebook(server, open_app):
    def open_():
        page = open_app(server).page
        page.click("#notebook-tab-button")
        expect(page.locator("#notebook-text")).to_be_editable()
        page.click("#notebook-text")
        return page, page.locator("#notebook-text")

    server.http.post("/ui/notebook/save", json={"text": ""}).raise_for_status()
    return open_


def wait_until_saved(server, text):
    wait_until(lambda: server.http.get("/ui/notebook").json()["text"] == text)


def test_what_is_deleted_just_after_it_was_typed_can_be_undone(open_notebook, server):
    page, text = open_notebook()
    page.keyboard.type("A first thought")
    page.keyboard.press("Control+a")
    page.keyboard.type("Another")
    for _ in range(5):
        page.keyboard.press("Backspace")
    wait_until_saved(server, "An")
    page.click("#notebook-undo")
    expect(text).to_have_value("Another")
    page.locator("#notebook-undo").press("Enter")
    expect(text).to_have_value("A first thought")

    # An input method's guesses are neither steps, nor disturbed by what arrives from another tab.
    text.press("End")
    keys = page.context.new_cdp_session(page)
    for guess in ("n", "ni"):
        keys.send("Input.imeSetComposition", {"text": guess, "selectionStart": len(guess), "selectionEnd": len(guess)})
    with page.expect_response("**/ui/notebook?id=*"):
        server.http.post("/ui/notebook/save", json={"text": "Title. A first thought"})
    keys.send("Input.insertText", {"text": "你"})
    expect(text).to_have_value("Title. A first thought你")
    page.click("#notebook-undo")
    expect(text).to_have_value("Title. A first thought")


def test_two_tabs_keep_each_others_text(open_notebook, server):
    (first, first_text), (second, second_text) = open_notebook(), open_notebook()
    second.context.set_offline(True)
    first.keyboard.type("From the first.")
    wait_until_saved(server, "From the first.")
    second.keyboard.type("From the second.")
    expect(second.locator("#notebook-notice")).to_contain_text("not answering")
    second.context.set_offline(False)
    for text in (first_text, second_text):
        expect(text).to_have_value("From the second.\nFrom the first.")
    expect(second.locator("#notebook-notice")).to_be_empty()

    second.keyboard.press("Shift+Enter")
    second.keyboard.type("Still here.")  # its caret has kept its place
    expect(first_text).to_have_value("From the second.\nStill here.\nFrom the first.")


def test_what_is_typed_stays_in_its_notebook(open_notebook, server):
    page, text = open_notebook()
    listed, first = page.locator("#notebook-list"), page.locator("#notebook-list").input_value()
    page.keyboard.type("The first")
    page.locator("#notebook-new").press("Enter")  # before that has been saved
    expect(text).to_have_value("")
    expect(text).to_be_focused()
    page.keyboard.type("The second")
    page.locator("#notebook-rename").press("Enter")
    page.get_by_role("textbox", name="Rename the notebook").fill("<b>Poems")
    page.keyboard.press("Enter")
    expect(listed.locator("option")).to_have_text(["<b>Poems", "The first"])
    listed.select_option(first)
    expect(text).to_have_value("The first")
    page.click("#notebook-delete")
    expect(text).to_have_value("The second")
    page.locator("#notebook-notice").get_by_role("button", name="Undo").click()
    expect(text).to_have_value("The first")
    page.reload()
    expect(text).to_have_value("The first")
