"""The Soft prompts tab."""

import json
import re
import zipfile

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.client import say
from tests.support.data import DATA
from tests.support.models import GREETING
from tests.support.soft_prompts import npy_bytes, write_kobold
from tests.support.training import REPLY, TOPICS

pytestmark = pytest.mark.browser


@pytest.fixture
def studio(server, open_app):
    server.load("llama-fp16")
    app = open_app(server)
    app.page.click("#studio-tab-button")
    expect(app.page.locator("#train-model input")).to_have_value("llama-fp16")
    return app


def fill(page, field, text):
    page.locator(f"{field} :is(input, textarea)").fill(text)


def expect_in_chat(studio, name, question, learnt):
    page = studio.page
    page.locator("#run").get_by_role("button", name="Chat with it").click()
    expect(page.locator("#soft-prompt input")).to_have_value(name)
    page.click("#parameters button")
    page.get_by_label("number input for Temperature").fill("0")
    expect(page.get_by_label("Use the model's defaults")).not_to_be_checked()
    page.get_by_label("Longest reply, in tokens").fill("32")
    reply = studio.ask(question)
    expect(reply.locator(".body")).to_contain_text(learnt)  # llama.cpp says what the trainer's own model did
    expect(reply.locator(".figures")).to_contain_text(f"soft prompt {name}")


def test_train_one_apply_it_and_chat(studio, server):
    page, run = studio.page, studio.page.locator("#run")
    studio.upload("[data-upload=train-data]", {"bad.csv": b"prompt,response\na,b,c"})
    expect(page.locator("#train-preview")).to_contain_text("Line 2 of bad.csv has 3 cells")
    rows = "".join(f"What is {topic}?;{REPLY}\r\n" for topic in ("<b>this</b>", *TOPICS))
    studio.upload("[data-upload=train-data]", {"values.csv": f"prompt;response\r\n{rows}".encode()})
    expect(page.locator("#train-preview")).to_contain_text("9 examples, read as prompt and response pairs")
    expect(page.locator("#train-preview")).to_contain_text("What is <b>this</b>?")
    page.click("#train-options button")
    fill(page, "#train-steps", "300")
    fill(page, "#train-threads", "1")
    page.click("#train")

    expect(run).to_contain_text(re.compile(r"Step \d+ of 300.*left"))
    expect(run.locator("polyline.training")).to_have_attribute("points", re.compile(r"(\S+ ){16}"))
    expect(run.locator("polyline.held-out")).to_have_attribute("points", re.compile(r"(\S+ ){2}"))  # a step to keep
    assert say(server, max_tokens=3)  # the chat's model answers meanwhile
    run.get_by_role("button", name="Stop").click()
    expect(run).to_contain_text(re.compile(r"Stopped after step \d+ of 300\.\s+Saved as values"))
    run.get_by_role("button", name="Resume").click()
    expect(run).to_have_attribute("data-state", "done", timeout=120_000)
    question, plain, learnt = (text[:40].strip() for text in run.locator(".sample").last.locator("p").all_inner_texts())
    assert learnt != plain

    page.click("#library tbody[data-value=values]")
    expect(page.locator("#soft-prompt-details h2")).to_have_text("values")
    page.click("#inspect")
    expect(page.locator("#inspection .vectors > div")).to_have_count(16)
    fill(page, "#compare-message", "What is a string?")
    page.click("#compare")
    expect(page.locator("#comparison .loss")).to_have_count(2)
    expect(page.locator("#comparison [data-signal=cancel-job]")).to_have_count(0)  # till then, Compare does nothing
    without, with_it = map(float, page.locator("#comparison .loss strong").all_inner_texts())
    assert with_it < without - 1
    page.get_by_label("Seed to use").fill("any")
    expect(page.locator("#comparison .loss")).to_have_count(2)  # a result stays, and an error goes
    page.click("#compare")
    expect(page.locator("#comparison")).to_contain_text("must be a whole number")
    page.get_by_label("Seed to use").fill("")
    expect(page.locator("#comparison")).to_be_hidden()

    expect_in_chat(studio, "values", question, learnt)


def test_saved_chats_and_a_system_prompt_as_sources(studio, server):
    page = studio.page
    page.get_by_role("radio", name="A system prompt").click()
    page.click("#train")
    expect(page.locator("#train-notice")).to_contain_text("Write the system prompt")
    fill(page, "#train-system-prompt", "The class statement is used to create a new object. " * 4)
    expect(page.locator("#train-notice")).to_be_hidden()
    page.reload()
    studio.wait_until_ready()
    page.get_by_role("radio", name="A system prompt").click()
    expect(page.locator("#train-system-prompt textarea")).to_have_value(re.compile("^The class statement"))
    fill(page, "#train-name", "distilled")
    page.click("#library tbody[data-value=peft]")
    expect(page.locator("#soft-prompt-details h2")).to_have_text("peft")
    further, origin = page.get_by_role("button", name="Train further"), page.locator("#train-origin")
    further.click()
    origin.get_by_role("button", name="Start afresh").press("Enter")
    expect(origin).to_be_hidden()
    further.press("Enter")
    expect(origin).to_contain_text("will start from peft")
    studio.upload(
        "[data-upload=train-questions]", {"mine.txt": "\n".join(f"What is {topic}?" for topic in TOPICS).encode()}
    )
    expect(page.locator("#train-preview")).to_contain_text("mine.txt: 8 examples")
    page.click("#train-options button")
    fill(page, "#train-steps", "20")
    fill(page, "#train-threads", "1")
    page.click("#train")
    run = page.locator("#run")
    expect(run).to_contain_text(re.compile(r"Saved as distilled.*on 1 held-out question.*too few.*from peft", re.S))
    expect(origin).to_be_hidden()
    expect(page.locator("#train-start_from input")).to_have_value("None")

    page.click("#library tbody[data-value=distilled]")
    expect(page.locator("#soft-prompt-details h2")).to_have_text("distilled")
    further.click()
    expect(origin).to_contain_text("distilled")
    page.once("dialog", lambda dialog: dialog.accept())
    page.locator("#soft-prompt-details").get_by_role("button", name="Remove").click()
    expect(run).to_contain_text("Its soft prompt has been removed")
    expect(run).not_to_contain_text("Chat with it")
    expect(origin).to_be_hidden()

    server.load("greeter")
    page.click("#chat-tab-button")
    studio.new_chat()
    studio.ask("A saved question")
    page.click("#studio-tab-button")
    page.get_by_role("radio", name="Saved chats").click()
    studio.choose_by_keys("#train-chats", "A saved question")
    expect(page.locator("#train-preview mark")).to_have_text(GREETING)


def test_a_slow_event_is_not_overtaken_by_a_later_one(studio):
    page = studio.page
    with studio.holding_back('"system"'):  # its answer clears the notice
        page.get_by_role("radio", name="A system prompt").click()
        page.click("#train")
    with studio.holding_back('"kobold-fp32"'):
        page.click("#library tbody[data-value=kobold-fp32]")
        page.click("#library tbody[data-value=peft]")
    expect(page.locator("#train-system-prompt")).to_be_visible()
    studio.wait_for_answers()
    expect(page.locator("#train-notice")).to_contain_text("Write the system prompt")
    expect(page.locator("#soft-prompt-details h2")).to_have_text("peft")


def test_upload_download_and_remove(studio, server):
    page, peft = studio.page, DATA / "softprompts" / "peft"
    files = {path.name: path.read_bytes() for path in peft.iterdir()}
    studio.upload(
        "[data-upload=library-upload]", files | {"nan.npy": npy_bytes([[np.nan]]), "<i>é&.npy": npy_bytes([[1.0] * 64])}
    )
    notice = page.locator("#library-notice")
    expect(notice).to_contain_text("Added as i-é&, llama-fp16-16-vectors.")
    expect(notice).to_contain_text("nan.npy has NaN")
    expect(page.locator("#soft-prompt-details")).to_contain_text(re.compile("64 wide.*llama-fp16, is 128 wide"))
    for label, name, member in (
        ("KoboldAI", "i-é&.zip", "tensor.npy"),
        ("PEFT", "i-é&-peft.zip", "i-é&/adapter_config.json"),
    ):
        with page.expect_download() as download:
            page.get_by_role("link", name=f"Download for {label}").click()
        assert download.value.suggested_filename == name
        assert member in zipfile.ZipFile(download.value.path()).namelist()
    notice.get_by_role("button", name="Name it").press("Enter")
    page.get_by_role("textbox", name="Name the soft prompt").fill("Sailor")
    page.keyboard.press("Enter")
    expect(page.locator("#soft-prompt-details h2")).to_have_text("Sailor")
    page.locator("#library").get_by_role("button", name="i-é&").click()
    expect(page.locator("#soft-prompt-details h2")).to_have_text("i-é&")
    page.once("dialog", lambda dialog: dialog.accept())
    page.locator("#soft-prompt-details").get_by_role("button", name="Remove").click()
    expect(page.locator("#library")).not_to_contain_text("i-é&")
    assert len([*(server.home / "softprompts" / ".deleted").glob("*/i-é&.npy")]) == 1


def test_a_chat_keeps_its_mix_and_is_warned_of_another_base_model(server, open_app):
    meta = json.dumps({"name": "<b>Other</b>", "author": "Zoë", "supported": ["Generic 6B"]})
    write_kobold(server.home / "softprompts" / "other.zip", np.ones((3, 128)), meta)
    write_kobold(server.home / "softprompts" / "narrow.zip", [[1.0] * 64])
    server.load("greeter")
    app = open_app(server)
    page, about = app.page, app.page.locator("#soft-prompt-about")
    app.new_chat()
    expect(page.locator("#strength")).to_be_hidden()
    app.choose("#soft-prompt", "other")
    expect(about).to_contain_text(re.compile(r"<b>Other</b> by Zoë.*made for Generic 6B\. With greeter", re.DOTALL))
    page.get_by_label("number input for Strength").fill("0.5")
    page.click("#blend-and-stack button")
    app.choose("#blend-with", "narrow")
    expect(about).to_contain_text("64 wide")
    expect(page.locator("#blend-with input")).to_have_value("None")
    app.choose("#blend-with", "peft")
    app.choose("#stacked", "other")
    mix = "soft prompt other with 50% peft at strength 0.5 + other at strength 0.5"
    expect(app.ask("Hi").locator(".figures")).to_contain_text(mix)
    page.reload()
    app.wait_until_ready()
    expect(page.get_by_label("number input for Strength")).to_have_value("0.5")
    expect(app.ask("Again").locator(".figures")).to_contain_text(mix)
