"""Projects, the defaults for new chats and Recently deleted, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.browser, pytest.mark.no_torch]
DROPPED = "() => { const held = new DataTransfer(); held.items.add(new File(['Text'], 'dropped.md')); return held }"


def by_keys(app, item, *entries):
    """Goes through an item's menu with the keyboard alone."""
    item.locator("[data-menu]").press("Enter")
    for entry in entries:
        wanted = app.page.get_by_role("menuitem", name=entry)
        for _ in range(wanted.evaluate("(one) => [...one.parentElement.querySelectorAll('button')].indexOf(one)")):
            app.page.keyboard.press("ArrowDown")
        expect(wanted).to_be_focused()
        app.page.keyboard.press("Enter")


def name_it(app, name):
    expect(app.page.locator("#sheet input")).to_be_focused()
    app.page.keyboard.type(f"{name}\n")


def test_defaults_and_a_project_from_its_start_to_its_erasure(chat_with, server):
    app = chat_with("greeter")
    page, sidebar, source = app.page, app.page.locator("#chat-list"), app.page.locator("#settings-source")
    prompt, project = page.locator("#system-prompt textarea"), sidebar.locator(".project")
    loose = sidebar.locator(".chat-item", has_text="Loose thought")

    prompt.fill("Be brief")
    prompt.blur()
    source.get_by_role("button", name="Use for new chats").press("Enter")
    expect(source).to_contain_text("New chats start with these")
    expect(source).to_be_focused()
    page.reload()
    app.wait_until_ready()
    app.ask("Loose thought")
    assert app.stored_settings()["system_prompt"] == "Be brief"

    page.get_by_role("button", name="New project").press("Enter")
    name_it(app, "<b>Thesis")
    expect(page.locator("#project-page h2")).to_have_text("<b>Thesis")
    expect(app.draft).to_be_focused()
    expect(prompt).to_have_value("Be brief")
    app.choose("#project-model", "endless")
    expect(page.locator("#model-switcher input")).to_have_value("endless")
    expect(page.locator("#model-note")).to_contain_text("will be loaded")
    app.choose("#model-switcher", "greeter")
    expect(page.locator("#project-model input")).to_have_value("greeter")
    documents, said = (
        page.get_by_role("list", name="Documents").get_by_role("listitem"),
        page.locator("#document-notice"),
    )
    app.upload("#add-documents", {"photo.bin": b"\0\1\2", "<i>'notes\".txt": "Café <b>".encode("utf-16")})
    expect(documents).to_have_count(1)
    expect(said).to_have_text(re.compile("^photo.bin is not a kind of file that can be read[^…]*$"))
    documents.get_by_role("button").first.press("Enter")
    expect(page.locator("#sheet code")).to_have_text("Café <b>")
    page.keyboard.press("Escape")
    documents.get_by_role("button", name="Delete").click()
    expect(documents).to_have_count(0)
    page.click("#show-deleted")
    page.locator("#deleted li", has_text="Document in “<b>Thesis”").get_by_role("button", name="Restore").click()
    page.locator("#project-page h3").first.dispatch_event("drop", {"dataTransfer": page.evaluate_handle(DROPPED)})
    expect(documents).to_contain_text(["<i>'notes", "dropped.md"])
    expect(page.locator("#attachments > *")).to_have_count(0)

    prompt.fill("Cite sources")
    app.ask("Chapter one")
    expect(sidebar.locator(".inside.current")).to_have_text("Chapter one")
    assert [app.stored_settings()[name] for name in ("system_prompt", "model")] == ["Cite sources", "greeter"]

    prompt.fill("Mine")
    prompt.blur()
    expect(source).to_contain_text("differ from those of the project <b>Thesis")
    source.get_by_role("button", name="Use the project's").click()
    expect(prompt).to_have_value("Cite sources")
    app.notice.get_by_role("button", name="Undo").click()
    expect(prompt).to_have_value("Mine")

    loose.drag_to(project)
    expect(sidebar.locator(".inside")).to_have_text(["Chapter one", "Loose thought"])
    loose.drag_to(sidebar.get_by_role("heading", name="Chats"))
    expect(sidebar.locator(".inside")).to_have_text(["Chapter one"])
    by_keys(app, loose, "Move to a project", "<b>Thesis")
    expect(sidebar.locator(".inside")).to_have_count(2)
    loose.locator(".chat-title").press("Enter")
    expect(prompt).to_have_value("Cite sources")
    by_keys(app, loose, "Take out of its project")
    expect(prompt).to_have_value("Be brief")

    by_keys(app, project, "Rename")
    name_it(app, "Book")
    expect(project).to_have_text("Book")
    by_keys(app, project, "New chat in it")
    expect(page.locator("#project-page .chat-title")).to_have_text(["Chapter one"])
    page.reload()
    app.wait_until_ready()
    app.draft.fill("Not sent yet")
    app.menu(page.locator("#project-page > header"), "Delete")
    expect(sidebar.locator(".chat-title")).to_have_text(["Chapter one", "Loose thought"])
    expect(app.draft).to_have_value("Not sent yet")

    app.menu(loose, "Delete")
    expect(loose).to_have_count(0)
    page.click("#show-deleted")
    deleted = page.locator("#deleted li")
    expect(deleted).to_contain_text(["24 hours left · Chat", "24 hours left · Project"])
    page.once("dialog", lambda question: question.accept())
    deleted.first.get_by_role("button", name="Erase").press("Enter")
    expect(deleted).to_contain_text(["Book"])
    expect(deleted).to_have_count(1)
    deleted.get_by_role("button", name="Restore").press("Enter")
    expect(sidebar.locator(".chat-title")).to_have_text(["Book", "Chapter one"])
    expect(page.locator("#show-deleted")).to_have_count(0)
