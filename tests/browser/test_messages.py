"""What can be done with messages and chats, in Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.chats import TURNS, pdf, with_template
from tests.support.client import wait_until
from tests.support.dialects import HARMONY_ANSWER, published, speaker
from tests.support.models import GREETING

pytestmark = [pytest.mark.browser, pytest.mark.no_torch]


def import_chat(app, *messages):
    listed = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(messages)]
    app.upload("#import-files", {"log.json": json.dumps(listed).encode(), "empty.json": b""})
    expect(app.page.locator("#import-state")).to_contain_text(re.compile("Imported 1 chat.*empty.json is empty", re.S))
    app.page.locator("#import-state").get_by_label("Dismiss").click()
    expect(app.page.locator("#history .last")).to_contain_text(messages[-1])


def test_editing_branching_and_deleting(chat_with):
    app = chat_with("greeter")
    page, mine = app.page, app.page.locator("#history .user")
    app.ask("First")
    app.ask("Second")
    app.draft.press("ArrowUp")
    page.get_by_label("The message's text").fill("Other")
    page.keyboard.press("Control+Enter")
    app.expect_texts(["First", GREETING, "Other", GREETING])
    mine.last.get_by_label("Previous version").click()
    app.expect_texts(["First", GREETING, "Second", GREETING])

    app.replies.first.get_by_label("Edit").click()
    page.get_by_label("The message's text").fill("")
    app.replies.first.get_by_role("button", name="Save").click()
    expect(app.notice).to_contain_text("cannot be empty")
    page.get_by_label("The message's text").fill("<b>Mine</b>")
    app.replies.first.get_by_role("button", name="Save").click()
    app.expect_texts(["First", "<b>Mine</b>", "Second", GREETING])
    app.replies.first.get_by_label("Previous version").press("Enter")
    app.expect_texts(["First", GREETING, "Second", GREETING])
    page.keyboard.press("Enter")  # the focus has moved to the other arrow
    app.expect_texts(["First", "<b>Mine</b>", "Second", GREETING])
    app.replies.first.get_by_label("Copy").click()
    app.expect_copied("<b>Mine</b>")

    app.replies.last.get_by_label("Edit").click()
    page.get_by_label("The message's text").fill("Welcome to")
    page.get_by_role("button", name="Continue from here").click()
    expect(app.replies.last.locator(".body")).to_have_text("Welcome to you!!")
    app.menu(mine.first, "Delete")
    expect(mine).to_have_count(1)
    app.notice.get_by_role("button", name="Undo").click()
    expect(mine).to_have_count(2)
    expect(app.draft).to_be_focused()

    app.menu(app.replies.first, "Branch into a new chat")
    expect(page.locator(".chat-item.current")).to_have_text("First (branch)")
    app.expect_texts(["First", "<b>Mine</b>"])
    page.get_by_role("button", name="First", exact=True).click()
    expect(app.replies).to_have_count(2)


def test_search_opens_a_long_chat_at_the_message(chat_with):
    app = chat_with("greeter")
    page, shown = app.page, app.page.locator("#history article")
    import_chat(app, *(f"A <i>zebrafish</i> {at}" if at == 101 else f"Message {at}" for at in range(300)))
    expect(shown).to_have_count(20)
    expect(shown.last).to_be_in_viewport()
    first = page.locator("#history article", has_text="Message 280")
    page.evaluate("document.getElementById('transcript').scrollTop = 0")
    expect(shown).to_have_count(40)
    expect(first).to_be_in_viewport()

    page.keyboard.press("Control+Shift+O")
    expect(page.locator(".welcome")).to_be_visible()
    page.keyboard.press("Control+k")
    expect(page.locator("#chat-search")).to_be_focused()
    page.keyboard.type("ZEBRA")
    expect(page.locator(".hit")).to_contain_text("A <i>zebrafish</i> 101")
    composing, sent = page.context.new_cdp_session(page), []
    page.on("request", lambda request: sent.append(request.post_data or ""))
    composing.send("Input.imeSetComposition", {"text": "f", "selectionStart": 1, "selectionEnd": 1})
    page.keyboard.press("Enter")
    composing.send("Input.insertText", {"text": "fi"})
    expect(page.locator(".hit mark")).to_have_text("zebrafi")
    assert [order for order in sent if "find" in order] == []
    page.click(".hit")
    expect(page.locator("#history article", has_text="zebrafish")).to_be_in_viewport()
    assert shown.count() <= 60
    page.click("#to-the-end")
    expect(page.locator("#history article", has_text="Message 299")).to_be_in_viewport()
    page.fill("#chat-search", "nowhere")
    expect(page.locator("#chat-hits")).to_have_text("No chat has those words.")


def test_rename_pin_and_export(chat_with):
    app = chat_with("greeter")
    page, current = app.page, app.page.locator(".chat-item.current")
    app.ask("Hi")
    app.menu(current, "Rename")
    page.get_by_role("textbox", name="Rename the chat").fill('a/"b" <c>')
    page.keyboard.press("Enter")
    expect(current).to_have_text('a/"b" <c>')
    expect(current.locator("[data-menu]")).to_be_focused()
    app.menu(current, "Pin")
    with page.expect_download() as download:
        app.menu(current, "Export as Markdown")
    exported = download.value.path().read_text()
    assert exported == f'# a/"b" &lt;c>\n\n## You\n\nHi\n\n## Assistant (greeter)\n\n{GREETING}\n'
    app.new_chat()
    app.ask("Newer")
    expect(page.locator(".chat-title").first).to_have_text('a/"b" <c>')
    with page.expect_download() as download:
        app.menu(page.locator("#chat-tools"), "Export all chats")
    assert json.loads(download.value.path().read_text())["chats"][-1]["title"] == "Newer"


def test_compare_and_carry_on_from_the_better_one(chat_with, server):
    with_template(server.models / "other", ["Hello", " there"])
    app = chat_with("greeter")
    app.page.get_by_label("Compare models or settings").click()
    app.page.locator(".variant").last.get_by_label("Model").select_option("other")
    app.send("Hi")
    sides = app.page.locator("#history .sides article")
    expect(sides.locator(".body")).to_have_text([GREETING, "Hello there"])
    expect(sides.locator(".figures")).to_contain_text(["tokens/s"] * 2)
    left, right = (side.bounding_box() for side in sides.all())
    assert (left["y"], left["x"] + left["width"] < right["x"]) == (right["y"], True)
    expect(app.page.locator("#variants")).to_be_hidden()
    app.page.reload()
    sides.last.get_by_role("button", name="Carry on from this").click()
    expect(app.page.locator("#model-switcher input")).to_have_value("other")
    app.ask("More")
    app.expect_texts(["Hi", "Hello there", "More", "Hello there"])


def test_attachments_show_their_cost_and_reach_the_prompt(chat_with, server):
    app = chat_with("greeter")
    app.upload("#attach-input", {"<a>.pdf": pdf("Tides turn twice."), "b.bin": b"\0\0"})
    expect(app.page.locator("#composer-notice")).to_contain_text("b.bin is not a kind of file")
    chip = app.page.locator("#attachments .file")
    block = "<file name='<a>.pdf'>\nTides turn twice.\n</file>"
    count = server.http.post("/v1/completions", json={"prompt": block, "max_tokens": 0}).json()["usage"][
        "prompt_tokens"
    ]
    expect(chip).to_contain_text(re.compile(rf"<a>\.pdf\s*{count} tokens"))
    app.page.reload()
    app.wait_until_ready()
    expect(chip).to_have_count(1)
    app.menu(app.ask("When?"), "Details and prompt")
    expect(app.page.locator("#sheet pre")).to_contain_text(f"{block}\n\nWhen?")
    expect(app.page.locator("#sheet dl")).to_contain_text(
        re.compile(r"greeter.*auto.*temperature 0.7.*Seed\s*\d+", re.S)
    )
    expect(chip).to_have_count(0)


def test_token_probabilities_and_writing_on_from_an_alternative(chat_with):
    app = chat_with("greeter")
    app.menu(app.ask("Hi"), "Token probabilities")
    tokens = app.page.locator(".tokens span")
    expect(tokens).to_have_text(["Good", " morning", " to", " you", "!!"])
    tokens.nth(1).click()
    choices = app.page.get_by_role("menuitem")
    expect(choices).to_have_count(5)
    expect(choices.first).to_have_text("␣morning100.0%")
    app.page.locator("#menu button:enabled:not(.taken)").last.click()
    expect(app.replies.locator(".version")).to_have_text("2 / 2")
    expect(app.replies.locator(".body")).to_have_text(re.compile(f"^Good.{{0,12}}{GREETING}", re.S))


def test_reasoning_is_shown_as_such_from_the_first_token_and_can_be_switched_off(chat_with, server):
    template = TURNS + "{% if enable_thinking is not defined or enable_thinking %}<think>{% else %}</think>{% endif %}"
    with_template(server.models / "thinker", ["Hm.", "</think>", "Yes."], template)
    with_template(server.models / "brooder", [" hm", " well"], template, endless=True, slow=True)
    app = chat_with("brooder")
    app.send("Go")
    expect(app.page.locator("#live .reasoning")).to_contain_text(re.compile("Thinking…hm well"))
    expect(app.live).to_have_text("")
    app.page.keyboard.press("Escape")
    expect(app.replies.locator(".reasoning .prose")).to_be_visible()

    app.switch_to("thinker")
    reply = app.ask("Again")
    expect(reply.locator(".body")).to_have_text("Yes.")
    expect(reply.get_by_text("Hm.")).to_be_hidden()
    reply.get_by_text("Reasoning").click()
    expect(reply.get_by_text("Hm.")).to_be_visible()
    app.page.get_by_label("Think before answering").uncheck()
    expect(app.ask("Quick").locator(".reasoning")).to_have_count(0)
    app.switch_to("greeter")
    expect(app.page.get_by_label("Think before answering")).to_be_hidden()


def test_a_gpt_oss_gguf_shows_no_marks_and_keeps_to_the_chats_effort_and_budget(chat_with, server):
    speaker(server.models / "oss", published("openai-gpt-oss-120b"), HARMONY_ANSWER)
    app = chat_with("oss.gguf")
    for question in ("Rain?", "And then?"):
        reply = app.ask(question)
        expect(reply.locator(".body")).to_have_text("It is dry.")
        expect(reply.locator(".reasoning .prose")).to_have_text("They ask about rain.")
    app.choose_by_keys("#reasoning-effort", "High")
    app.page.get_by_label("Longest reasoning").fill("2")
    reply = app.ask("Briefly?")
    expect(reply.locator(".reasoning .prose")).to_have_text("They ask")
    expect(reply.locator(".body")).to_contain_text("It is dry.")
    assert app.stored_settings().items() >= {"reasoning_effort": "high", "thinking_budget": 2}.items()


def test_scrolling_follows_the_reply_until_the_reader_scrolls_up(chat_with, server):
    with_template(server.models / "tall", ["line", "\n\n"], endless=True, slow=True)
    app = chat_with("tall")
    app.send("Go")
    lines, view = app.live.locator("p"), app.page.locator("#transcript")
    expect(lines.nth(60)).to_be_attached()
    wait_until(lambda: view.evaluate("(e) => e.scrollHeight - e.scrollTop - e.clientHeight") < 400)  # at the next frame
    view.evaluate("(e) => e.scrollTop = 100")
    expect(lines.nth(lines.count() + 40)).to_be_attached()
    assert view.evaluate("(e) => e.scrollTop") == 100
    app.page.keyboard.press("Escape")
    expect(app.replies).to_have_count(1)
    assert view.evaluate("(e) => e.scrollTop") == 100


def test_every_control_has_a_name(chat_with):
    app = chat_with("greeter")
    app.ask("Hi")
    app.page.get_by_text("Parameters").click()
    app.page.click("#compare-button")
    expect(app.page.locator(".variant")).to_have_count(2)
    for tab in ("chat", "notebook", "characters"):
        app.page.click(f"#{tab}-tab-button")
        expect(app.page.locator(f"#{tab}-tab textarea").first).to_be_visible()
        controls = re.findall(
            r"- (?:button|textbox|combobox|checkbox|slider|spinbutton|searchbox)\b.*",
            app.page.locator(f"#{tab}-tab").aria_snapshot(),
        )
        assert (len(controls) > 3, [line for line in controls if not re.match(r'- \w+ "', line)]) == (True, [])


def test_no_two_parts_of_the_page_share_an_id(chat_with):
    page = chat_with("greeter").page
    for tab in ("models", "studio", "lab", "notebook", "characters", "extensions"):
        page.click(f"#{tab}-tab-button")
        expect(page.locator(f"#{tab}-tab :is(h2, textarea)").first).to_be_visible()
    ids = page.evaluate("[...document.querySelectorAll('main [id]')].map((one) => one.id).filter(Boolean)")
    assert (len(ids) > 50, sorted({one for one in ids if ids.count(one) > 1})) == (True, [])
