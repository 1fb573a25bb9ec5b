"""MCP tools from end to end: a server is added and chosen, and its calls are approved, stopped and kept."""

import base64
import json
import re

import psutil
import pytest
from playwright.sync_api import expect

from tests.support.client import wait_until
from tests.support.tool_servers import MARKUP, TOKEN, Journal, by_http, by_stdio, write_caller

pytestmark = [pytest.mark.browser, pytest.mark.no_torch]


def test_tools_are_added_chosen_approved_and_kept(start_server, open_app, tmp_path):
    journal = Journal(tmp_path / "journal")
    write_caller(tmp_path / "models" / "caller")
    with by_http(journal) as web:
        (settings := tmp_path / "settings.json").write_text(json.dumps({"mcpServers": {"web": web}}))
        (users := tmp_path / "users.txt").write_text("ada:a\nbob:b")
        server = start_server("--model=caller", f"--settings={settings}", f"--gradio-auth-path={users}", zoo=None)
        server.http.auth, bob = ("ada", "a"), {"auth": ("bob", "b")}
        app = open_app(server, extra_http_headers={"Authorization": f"Basic {base64.b64encode(b'ada:a').decode()}"})
        page, pasted = app.page, json.dumps({"mcpServers": {"notes": by_stdio(journal)}})
        approval, choice = page.locator("#live .approval"), page.locator("tool-choice")

        proxied = server.http.post("/ui/tool-servers", json={"text": pasted}, headers={"X-Forwarded-For": "127.0.0.1"})
        assert (proxied.status_code, "put it in the settings file" in proxied.text) == (403, True)
        page.click("#settings-tab-button")
        page.fill("#pasted-servers", pasted)
        page.locator("#add-servers button").press("Enter")
        row = page.locator("tool-servers").get_by_role("group", name="notes")
        expect(row).to_contain_text("Starts when needed")
        expect(page.locator("#pasted-servers")).to_have_value("")
        with page.expect_response("**/tool-servers/users"):
            row.get_by_label("bob").press("Space")
        assert re.findall(r'data-server="(\w+)"', server.http.get("/ui/tools", **bob).text) == ["notes"]
        assert server.http.get("/ui/tool-servers", **bob).status_code == 403
        shown = page.content()

        # All of one server and one tool of the other, for a project, whose new chat then has them.
        page.click("#chat-tab-button")
        page.click("#new-project")
        page.locator("#sheet input").fill("Sums")
        page.keyboard.press("Enter")
        expect(page.locator("#project-page h2")).to_have_text("Sums")
        choice.get_by_role("checkbox", name="notes").press("Space")
        choice.get_by_role("button", name="The tools of web").press("Enter")
        choice.get_by_role("checkbox", name="add").press("Space")
        expect(choice.locator("[data-unfold]")).to_have_text(["7 tools"] * 2)
        app.wait_for_answers()
        page.reload()
        app.wait_until_ready()
        page.get_by_role("button", name="This chat's tools: notes, web").press("Enter")
        expect(choice.get_by_role("checkbox", name="notes")).to_be_focused()

        # The call waits through a reload, and is approved by keyboard alone.
        app.send("#other")
        expect(approval.locator("h3")).to_have_text("Allow add from web?")
        page.reload()
        expect(approval.locator("dt, dd")).to_have_text(["a", "1", "b", "2"])
        waiting = page.locator("#live article").get_attribute("data-id")
        assert server.http.post(f"/ui/messages/{waiting}/calls/0", json={"answer": "once"}, **bob).is_client_error
        assert journal.lines() == ["started"] * 2
        app.draft.focus()
        for _ in range(2):
            page.keyboard.press("Shift+Tab")
        expect(approval.get_by_role("button", name="Always allow")).to_be_focused()
        page.keyboard.press("Enter")
        expect(app.replies.locator(".call summary")).to_have_text("Used add from web")
        expect(app.replies.locator(".result")).to_be_hidden()
        app.replies.locator(".call summary").press("Enter")
        expect(app.replies.locator(".result")).to_have_text("3", use_inner_text=True)
        expect(app.ask("#other").locator(".body")).to_have_text("Done.")
        choice.get_by_role("button", name="The tools of web").click()
        choice.get_by_role("button", name="Ask again before add").click()
        expect(choice).not_to_contain_text("Always allowed")
        app.send("#other")
        approval.get_by_role("button", name="Refuse").click()
        expect(app.replies.last.locator("summary")).to_have_text("Refused add from web")
        assert journal.lines()[2:] == ["add 1 2"] * 2

    # The server at that address has gone, and this chat does without it.
    expect(app.ask("#add").get_by_role("alert")).to_contain_text("The tool server web failed. ")
    app.menu(app.replies.last, "Delete")
    expect(app.replies).to_have_count(3)
    choice.get_by_role("checkbox", name="add").uncheck()
    app.send("#draw")
    expect(approval.locator("dd")).to_have_text(MARKUP)
    page.locator("#system-prompt textarea").press("Control+Enter")  # not from another box
    expect(page.locator("#system-prompt textarea")).to_be_focused()
    app.draft.press("Control+Enter")
    drawn = app.replies.nth(3)
    expect(drawn.locator(".result")).to_contain_text(MARKUP)
    page.wait_for_function("document.querySelector('#history .steps img')?.naturalWidth")

    app.send("#crash")
    approval.get_by_role("button", name="Allow once").click()
    expect(app.replies.nth(4).locator(".result")).to_contain_text("It ended without answering", use_inner_text=True)
    assert "has expired" not in server.http.get("/ui/tools", **bob).text
    page.click("#tools-in-use")
    choice.get_by_role("button", name="See what it printed").click()
    expect(row.locator("pre")).to_be_focused()
    expect(row.locator("pre")).to_contain_text("the token [hidden] has expired")
    page.click("#chat-tab-button")
    app.send("#add")
    expect(page.locator("#live .said")).to_have_text("Let me add.")
    page.click("#stop")
    expect(app.replies.nth(5)).to_contain_text("The reply ended before this call was approved", use_inner_text=True)

    app.send("#wait")
    approval.get_by_role("button", name="Allow once").click()
    journal.wait_for("waiting")
    page.keyboard.press("Escape")
    journal.wait_for("cancelled")
    expect(app.replies).to_have_count(7)

    # Loadstone is killed while a call hangs.
    app.send("#hang")
    approval.get_by_role("button", name="Allow once").click()
    hung = psutil.Process(int(journal.wait_for("hanging").split()[1]))
    expect(page.locator("#live .call summary")).to_have_text("Running hang from notes…")
    assert TOKEN not in shown + page.content() + server.http.get("/ui/export").text + server.log.read_text()
    app.wait_for_answers()
    page.goto("about:blank")
    server.kill()
    wait_until(lambda: not hung.is_running() or hung.status() == psutil.STATUS_ZOMBIE, 60)
    page.goto(server.start().url)
    verbs = ["Used add", "Used add", "Refused add", "Used draw", "Tried crash", "Did not use add"]
    verbs += ["Cut short: wait", "Cut short: hang"]
    expect(app.replies.locator(".call summary")).to_contain_text(verbs)
    expect(app.replies.last).to_contain_text("It may or may not have had its effect.", use_inner_text=True)
    expect(page.locator("#tools-in-use")).to_have_text("notes")
    page.locator("#chat-list .project .chat-title").click()
    expect(page.locator("#tools-in-use")).to_have_text("notes, web")
