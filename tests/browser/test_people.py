"""The page as someone who is no administrator sees it, and the API's own page."""

import pytest
from playwright.sync_api import expect

from tests.support.client import HELLO
from tests.support.models import GREETING

pytestmark = [pytest.mark.browser, pytest.mark.no_torch]


def test_a_user_has_their_own_chats_and_the_loaded_models_and_the_docs_work_offline(start_server, tmp_path, open_app):
    (tmp_path / "users.txt").write_text("ada:a\nbob:b")
    server = start_server(f"--gradio-auth-path={tmp_path}/users.txt")
    server.http.auth = ("ada", "a")
    for name in ("greeter", "llama.gguf"):
        server.load(name)
    bob, refused = open_app(server, http_credentials={"username": "bob", "password": "b"}), []
    page = bob.page
    page.on("response", lambda response: response.status > 401 and refused.append(response.url))
    expect(page.get_by_role("tab")).to_have_text(["Chat", "Notebook", "Characters"])
    expect(page.locator("#signed-in")).to_have_text("bob")
    page.click("#model-switcher input")
    expect(page.locator("#model-switcher").get_by_role("option")).to_have_count(2)
    page.get_by_role("option", name="greeter").click()
    expect(page.locator("#model-line")).to_contain_text("repacked")
    expect(bob.ask("A private matter")).to_contain_text(GREETING)
    assert (refused, server.info()["model_name"]) == ([], "llama.gguf")
    assert "private" not in server.http.get("/ui/export").text

    page.goto(f"{server.url}/docs")
    route = page.locator(".opblock", has=page.locator("[data-path='/v1/chat/completions']"))
    route.click()
    route.get_by_role("button", name="Try it out").click()
    route.locator("textarea").fill(str({"messages": HELLO}).replace("'", '"'))
    route.get_by_role("button", name="Execute").click()
    expect(route.locator(".live-responses-table")).to_contain_text(GREETING)
