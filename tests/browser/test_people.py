"""The page as someone who is no administrator sees it, and the API's own page."""

import pytest
from playwright.sync_api import expect

from tests.support.chats import write_extension
from tests.support.client import HELLO
from tests.support.models import GREETING
from tests.support.page import App
from tests.support.warm_start import WarmServer

pytestmark = [pytest.mark.browser, pytest.mark.no_torch]
PANEL = """
    import gradio as gr
    def ui():
        box = gr.Textbox("sk-private", label="Service key")
        box.change(print, box)
        gr.Textbox(lambda: "also private")
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, zoo):
    home = tmp_path_factory.mktemp("people")
    (home / "users.txt").write_text("ada:a\nbob:b")
    write_extension(home, "service", PANEL)
    flags = f"--gradio-auth-path={home}/users.txt", "--no-spare-worker", "--extensions", "service", "documents"
    with WarmServer(home, f"--model-dir={zoo}", *flags) as running:
        running.http.auth = ("ada", "a")
        for name in ("greeter", "llama.gguf"):
            running.load(name)
        yield running


def sign_in(page, user, password):
    page.get_by_label("User name").fill(user)
    page.get_by_label("Password").fill(password)
    page.get_by_label("Password").press("Enter")
    expect(page.locator("#signed-in")).to_have_text(user)


@pytest.fixture
def signed_in(server, browser):
    with browser.new_context(viewport={"width": 1360, "height": 860}) as context:

        def open_(user, password):
            context.request.post(f"{server.url}/sign-in", form={"user": user, "password": password})
            apps.append(App(context.new_page(), server))
            return apps[-1]

        apps = []
        yield open_
        assert [fault for app in apps for fault in app.faults] == []


def test_signing_out_takes_every_tab_to_the_sign_in_page_and_drafts_stay_their_owners(server, signed_in):
    first, second = signed_in("bob", "b"), signed_in("bob", "b")
    for app in (first, second):
        app.draft.fill("Half a thought")
    first.page.get_by_role("button", name="Sign out").click()
    for app in (first, second):
        expect(app.page).to_have_url(f"{server.url}/sign-in")
    sign_in(first.page, "bob", "b")
    expect(first.draft).to_have_value("Half a thought")

    # Another person signs in from the second tab, and the first must not go on showing Bob's page.
    sign_in(second.page, "ada", "a")
    expect(first.page.locator("#signed-in")).to_have_text("ada")
    for app in (first, second):
        expect(app.draft).to_have_value("")
    first.page.set_viewport_size({"width": 390, "height": 760})
    first.page.get_by_role("button", name="Sign out").press("Enter")
    expect(first.page).to_have_url(f"{server.url}/sign-in")


def test_only_an_administrator_is_sent_the_extensions_panels(server):
    for path in ("/", "/config", "/gradio_api/info?all_endpoints=1"):
        sent = server.http.get(path, auth=("bob", "b")).text
        assert [secret for secret in ("sk-private", "also private", "documents/files") if secret in sent] == []
    assert "sk-private" in server.http.get("/config").text


def test_a_user_has_their_own_chats_and_the_loaded_models_and_the_docs_work_offline(server, signed_in):
    bob, refused = signed_in("bob", "b"), []
    page = bob.page
    page.on("response", lambda response: response.status > 401 and refused.append(response.url))
    page.reload()
    bob.wait_until_ready()
    expect(page.get_by_role("tab")).to_have_text(["Chat", "Notebook", "Characters", "Settings"])
    expect(page.locator("#signed-in")).to_have_text("bob")
    page.click("#model-switcher input")
    expect(page.locator("#model-switcher").get_by_role("option")).to_have_count(2)
    page.get_by_role("option", name="greeter").click()
    expect(page.locator("#model-line")).to_contain_text("repacked")
    expect(bob.ask("A private matter")).to_contain_text(GREETING)
    expect(bob.replies).not_to_contain_text("Documents")
    assert (refused, server.info()["model_name"]) == ([], "llama.gguf")
    assert "private" not in server.http.get("/ui/export").text

    page.goto(f"{server.url}/docs")
    route = page.locator(".opblock", has=page.locator("[data-path='/v1/chat/completions']"))
    route.click()
    route.get_by_role("button", name="Try it out").click()
    route.locator("textarea").fill(str({"messages": HELLO}).replace("'", '"'))
    route.get_by_role("button", name="Execute").click()
    expect(route.locator(".live-responses-table")).to_contain_text(GREETING)


def test_characters_and_presets_are_their_makers_own_until_they_are_shared(signed_in):
    def open_characters(user):
        page = signed_in(user, user[0]).page
        page.get_by_role("tab", name="Characters").click()
        return page, page.locator("#character-list .cast strong")

    page, names = open_characters("ada")
    for name in ("Diary", "Pilot"):
        page.get_by_role("button", name="New", exact=True).click()
        expect(page.locator("#character-heading h2")).to_have_text("A new character")
        page.locator("#character-form").get_by_label("Name", exact=True).fill(name)
        page.click("#save-character")
        expect(names.last).to_have_text(name)
    page.get_by_role("button", name="Share with everyone").press("Enter")
    expect(page.get_by_role("button", name="Stop sharing")).to_be_visible()
    page.close()

    page, names = open_characters("bob")
    expect(names).to_have_text(["Pilot"])
    names.click()
    expect(page.locator("#character-heading")).to_contain_text("Everyone shares this character")
    page.locator("#save-character").press("Enter")
    expect(names).to_have_text(["Pilot", "Pilot (2)"])
    page.get_by_role("tab", name="Chat").click()
    page.get_by_text("Parameters").click()
    page.locator("#save-preset").click()
    page.locator("dialog[open]").get_by_role("textbox").fill("Calm")
    page.keyboard.press("Enter")
    expect(page.locator("#preset-notice")).to_contain_text("Only you have this preset.")
