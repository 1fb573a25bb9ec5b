"""A page that is open while Loadstone is started again."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.models import GREETING

pytestmark = [pytest.mark.browser, pytest.mark.no_torch]
SWITCH = "Look things up in my documents"


def test_an_open_page_reloads_with_its_drafts_and_the_documents_stay_off(start_server, open_app):
    server = start_server("--model=greeter", "--extensions", "documents")
    app, writer = open_app(server), open_app(server).page
    page = app.page
    for one in (page, writer):
        one.get_by_role("button", name="Documents").click()
    page.get_by_label(SWITCH).press("Space")
    expect(writer.get_by_label(SWITCH)).not_to_be_checked()
    writer.click("#notebook-tab-button")
    expect(writer.locator("#notebook-text")).to_be_editable()

    # With other extensions, and an event that comes before the page has asked for the status.
    page.route("**/ui/status*", lambda route: route.abort())
    app.draft.fill("Still to send")
    app.wait_for_answers()  # or Gradio would reload the page for the event that failed
    server.kill()
    writer.fill("#notebook-text", "Typed while it was down")
    server.flags += ("example",)
    server.start()
    with page.expect_event("load"), page.expect_response(re.compile("/run/")) as refused:
        app.draft.press("Enter")
    assert refused.value.status == 409
    page.unroute("**/ui/status*")
    app.wait_until_ready()
    expect(page.get_by_role("button", name="Example")).to_be_visible()
    expect(app.draft).to_have_value("Still to send")
    app.draft.press("Enter")
    app.expect_texts(["Still to send", GREETING])
    expect(app.replies).not_to_contain_text("nothing to look up")
    page.get_by_role("button", name="Documents").click()
    expect(page.get_by_label(SWITCH)).not_to_be_checked()

    expect(writer.get_by_text("Example", exact=True)).to_be_attached()
    expect(writer.locator("#notebook-text")).to_be_visible()
    expect(writer.locator("#notebook-text")).to_have_value("Typed while it was down")

    # A browser's event that does not say which page it is from.
    event = {"fn_index": 0, "data": []}
    for route in ("run/predict", "queue/join"):
        assert server.http.post(f"/gradio_api/{route}", json=event, headers={"Origin": server.url}).status_code == 409
