"""The Chat tab, in Chromium."""

import re
import shutil
import time

import psutil
import pytest
from playwright.sync_api import expect

from scripts.harness import STARTER
from tests.support import models
from tests.support.client import complete, wait_until
from tests.support.data import DATA, read_json
from tests.support.models import GREETING
from tests.support.soft_prompts import write_kobold

pytestmark = [pytest.mark.browser, pytest.mark.no_torch]


def test_chat_stop_switch_restart_and_find_the_history(start_server, starter_dir, open_app):
    server = start_server(f"--model-dir={starter_dir}", f"--model={STARTER}")
    app = open_app(server)
    expect(app.page.locator("#model-switcher input")).to_have_value(STARTER)  # its defaults come with that
    app.page.get_by_text("Parameters").click()
    app.page.get_by_label("number input for Temperature").fill("0")
    first = app.ask("What is the capital of France?")
    expect(first).to_contain_text("Paris")
    expect(first.locator(".figures")).to_contain_text(re.compile(r"tokens/s.*/ 8,192 context", re.S))

    app.send("Write a very long story about a lighthouse keeper.")
    expect(app.live).to_contain_text(re.compile(r"(\w+\W+){5}"))
    app.page.click("#stop")
    expect(app.replies).to_have_count(2)
    expect(app.replies.last).to_have_attribute("data-status", "stopped")

    app.switch_to("greeter")
    expect(app.ask("And you?").locator(".body")).to_have_text(GREETING)
    before = app.page.locator("#history .body").all_inner_texts()

    server.kill()
    server.flags = server.flags[:-1]
    later = open_app(server.start())
    expect(later.page.locator("#history .body")).to_have_text(before, use_inner_text=True)
    expect(later.page.locator(".chat-title")).to_have_text(["What is the capital of France?"])
    expect(later.page.locator("#model-switcher input")).to_have_value("greeter")
    later.page.get_by_text("Parameters", exact=True).first.click()
    expect(later.page.get_by_label("number input for Temperature")).to_have_value("0")


def test_an_old_tab_adds_to_its_chat_after_a_restart(start_server, open_app):
    server = start_server()
    server.load("endless")
    app = open_app(server)
    app.send("First")
    expect(app.live).to_contain_text(" tick tock" * 100)
    wait_until(lambda: " tick tock" * 100 in server.http.get("/ui/export").text)  # it is saved twice a second
    server.kill()
    expect(app.page.locator("#model-line")).to_contain_text("not answering")
    app.draft.fill("Second")
    server.start().load("greeter")
    expect(app.replies).to_contain_text("cut short when Loadstone stopped")
    expect(app.draft).to_have_value("Second")
    app.draft.press("Enter")
    expect(app.page.locator("#history .body")).to_contain_text(["First", " tick tock" * 100, "Second", GREETING])
    expect(app.page.locator(".chat-title")).to_have_count(1)


def test_chatting_does_not_depend_on_gradios_event_stream(chat_with):
    app = chat_with("greeter")
    app.page.route("**/queue/data*", lambda route: None)  # never answered, as when the client has lost track of it
    app.switch_to("llama-fp16")
    app.switch_to("greeter")
    expect(app.ask("Hi").locator(".body")).to_have_text(GREETING)
    app.page.unroute_all(behavior="ignoreErrors")


def test_a_killed_worker_keeps_the_partial_text_and_the_next_message_works(chat_with, server):
    app = chat_with("endless")
    app.send("Go")
    expect(app.live).to_contain_text("tick tock tick")
    psutil.Process(server.info()["worker_pid"]).kill()
    expect(app.replies.locator(".problem")).to_contain_text("The next message starts it again")
    expect(app.replies.locator(".body")).to_contain_text("tick tock tick")
    app.send("Again")
    expect(app.live).to_contain_text("tick tock")
    app.page.click("#stop")
    expect(app.replies).to_have_count(2)


def test_a_reply_goes_to_its_own_chat_while_another_is_open(chat_with):
    app = chat_with("endless")
    app.page.get_by_text("Parameters").click()
    app.page.get_by_label("Longest reply").fill("1000")
    app.send("Chat A")
    expect(app.live).to_contain_text("tick")
    app.new_chat()
    expect(app.page.locator("#transcript")).not_to_contain_text("tick")
    app.page.get_by_label("Longest reply").fill("2")
    expect(app.ask("Chat B").locator(".body")).to_have_text("tick tock")
    app.page.get_by_role("button", name="Chat A").click()
    expect(app.replies.locator(".body")).to_have_text(" tick tock" * 500)
    expect(app.page.get_by_label("Longest reply")).to_have_value("1000")


def test_a_waiting_reply_shows_its_place_in_the_queue(chat_with, server):
    app = chat_with("endless")
    hog = complete(server, [9] * 8150, stream=True)  # it leaves no room in the context
    app.send("Go")
    expect(app.page.locator("#live .stage")).to_have_text("Waiting: number 1 in the queue")
    hog.close()
    expect(app.live).to_contain_text("tick tock")
    expect(app.page.locator("#live .stage")).to_be_empty()
    app.page.click("#stop")
    expect(app.replies).to_have_count(1)


def test_a_reload_picks_the_live_reply_up(chat_with):
    app = chat_with("endless")
    app.send("Go")
    expect(app.live).to_contain_text("tick")
    app.page.reload()
    expect(app.live).to_contain_text("tick tock")
    app.page.click("#stop")
    expect(app.replies).to_have_attribute("data-status", "stopped")


def test_a_refused_message_stays_and_its_error_goes_with_the_cause(server, open_app):
    server.unload()
    app = open_app(server)
    app.send("Keep this")
    expect(app.notice).to_contain_text("No model is loaded. Choose one")
    expect(app.draft).to_have_value("Keep this")
    server.load("endless")
    expect(app.notice).to_have_text("")
    app.draft.press("Enter")
    expect(app.live).to_contain_text("tick")
    app.send("Too soon")
    expect(app.notice).to_contain_text("still being written")
    app.page.keyboard.press("Escape")
    expect(app.notice).to_have_text("")
    expect(app.draft).to_have_value("Too soon")


def test_a_chat_longer_than_the_context_says_so(chat_with, server):
    models.scripted(server.models / "short", ["Yes."])
    app = chat_with("short", context_length=128)
    app.page.fill("#system-prompt textarea", "Be kind.")
    for _ in range(4):
        reply = app.ask("Tell me more about it.")
    expect(reply).to_contain_text(re.compile(r"Yes\..*did not see its first \d+ messages", re.S))


def test_prices_formulas_tags_images_and_code(chat_with, server):
    code = 'print("C:\\\\new\\n $a$ <i>")'
    script = ["It costs $5 or $10. ", "So $x^2$.\n\n", "<b>bold</b><script>f()</script> ",
              f"![cat](http://127.0.0.1:{server.port + 1}/cat.png)\n\n", f"```python\n{code}\n```"]  # fmt: skip
    models.scripted(server.models / "marked-up", script)
    app = chat_with("marked-up")
    body = app.ask("<img src=x> *as typed*").locator(".body")
    expect(body).to_contain_text("It costs $5 or $10.")
    expect(body.locator("math msup")).to_be_visible()
    expect(body).to_contain_text("<b>bold</b><script>f()</script>")
    expect(app.page.locator("#history .user")).to_have_text("<img src=x> *as typed*")
    expect(app.page.locator("#chat-layout img")).to_have_count(0)
    body.get_by_role("button", name="Copy").click()
    app.expect_copied(code)


def test_regenerate_versions_and_delete(chat_with):
    app = chat_with("greeter")
    app.ask("Delete me")
    app.page.get_by_role("button", name="Regenerate").click()
    expect(app.replies.locator(".version")).to_have_text("2 / 2")
    expect(app.draft).to_be_focused()
    app.page.get_by_label("Previous version").click()
    expect(app.replies.locator(".version")).to_have_text("1 / 2")
    app.menu(app.page.locator(".chat-item.current"), "Delete")
    expect(app.page.locator("#chat-list")).not_to_contain_text("Delete me")
    app.notice.get_by_role("button", name="Undo").click()
    expect(app.page.locator(".chat-item.current")).to_have_text("Delete me")
    app.menu(app.page.locator(".chat-item.current"), "Delete")
    expect(app.notice).to_contain_text("was deleted")
    app.page.reload()
    app.page.get_by_role("button", name="Recently deleted").press("Enter")
    app.page.locator("#deleted li", has_text="Delete me").get_by_role("button", name="Restore").click()
    expect(app.page.locator(".chat-item.current")).to_have_text("Delete me")
    expect(app.replies.locator(".version")).to_have_text("1 / 2")


def test_a_deleted_preset_can_be_restored_or_erased_after_its_undo_has_gone(chat_with, server):
    (kept := server.home / "data" / "presets" / ".deleted" / str(time.time_ns())).mkdir(parents=True)
    shutil.copy(DATA / "stored" / "preset-v1.json", kept / "old.json")
    (erased := kept.with_name("1")).mkdir()
    shutil.copy(kept / "old.json", erased / "older.json")
    name, app = read_json(kept / "old.json")["name"], chat_with("greeter")
    app.page.get_by_role("button", name="Recently deleted").click()
    app.page.once("dialog", lambda question: question.accept())
    app.page.locator(f"#deleted [data-key='{erased.name}']").get_by_role("button", name="Erase").click()
    expect(app.page.locator("#deleted li", has_text=name)).to_have_count(1)
    assert not erased.exists()
    app.page.locator("#deleted li", has_text=name).get_by_role("button", name="Restore").click()
    wait_until(lambda: (kept.parents[1] / "old.json").exists())
    app.page.get_by_text("Parameters").click()
    app.choose("#preset", name)
    expect(app.page.locator("#preset input")).to_have_value(name)


def test_a_soft_prompt_is_checked_when_chosen_and_then_used(chat_with, server):
    write_kobold(server.home / "softprompts" / "narrow.zip", [[1.0] * 64])
    app = chat_with("greeter")
    app.choose("#soft-prompt", "narrow")
    expect(app.page.locator("#soft-prompt-about")).to_contain_text(re.compile("64 wide.*128 wide"))
    expect(app.page.locator("#soft-prompt input")).to_have_value("None")
    app.choose("#soft-prompt", "kobold-fp32")
    expect(app.page.locator("#soft-prompt-about")).to_contain_text("vectors, 128 wide")
    expect(app.ask("Hi").locator(".figures")).to_contain_text("soft prompt kobold-fp32")


def test_a_phone_in_the_dark(server, open_app):
    server.load("greeter")
    app = open_app(server, viewport={"width": 375, "height": 700}, color_scheme="dark", is_mobile=True, has_touch=True)
    for name, drawer in (("Chat settings", "#chat-settings"), ("Chats", "#chat-sidebar")):
        app.page.get_by_role("button", name=name, exact=True).tap()
        app.page.locator(drawer).get_by_role("button", name="Close").tap()
        expect(app.page.locator(drawer)).to_be_hidden()
    app.page.keyboard.press("Enter")  # the focus is back on the button that opened it
    expect(app.page.locator("#chat-sidebar")).to_be_visible()
    app.page.keyboard.press("Escape")
    expect(app.page.locator("#chat-sidebar")).to_be_hidden()
    app.page.get_by_role("button", name="Chats", exact=True).tap()
    app.new_chat()
    app.draft.fill("Hi")
    app.page.tap("#send")
    expect(app.replies).to_contain_text(GREETING)
    for control in ("#send", "#draft", "#model-switcher", "#models-tab-button"):
        expect(app.page.locator(control)).to_be_in_viewport(ratio=0.98)
    expect(app.page.locator("body")).to_have_css("color-scheme", "dark")
    app.page.get_by_label("Switch between light and dark").tap()
    expect(app.page.locator("body")).to_have_css("color-scheme", "light")
