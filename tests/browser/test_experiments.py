"""The Soft prompts tab: a document, sweeps, and the table that compares runs."""

import csv
import io
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from loadstone.training.document.recall import ContextResult, Question, Recall
from loadstone.training.runs import Run, RunStore
from tests.browser.test_studio import expect_in_chat, fill, studio  # noqa: F401 (a fixture)
from tests.support.training import REPLY, TOPICS

pytestmark = pytest.mark.browser


def test_a_document_becomes_a_deep_prefix_and_then_a_chat(studio):  # noqa: F811
    page, run = studio.page, studio.page.locator("#run")
    page.get_by_role("radio", name="A document").click()
    expect(page.get_by_role("radio", name="Deep")).to_be_checked()
    page.click("#train")
    expect(page.locator("#train-notice")).to_contain_text("Choose the document")
    studio.upload("[data-upload=train-document]", {"blank.txt": b" \n"})
    expect(page.locator("#train-preview .problem")).to_contain_text("blank.txt")
    text = " ".join(f"The <b>value</b> of {topic} is {1871 + number}." for number, topic in enumerate(TOPICS))
    studio.upload("[data-upload=train-document]", {"values.txt": text.encode()})
    expect(page.locator("#train-preview")).to_contain_text("The <b>value</b> of a class is 1871.")
    page.click("#train-options button")
    fill(page, "#train-vectors", "12")
    fill(page, "#train-threads", "1")
    fill(page, "#train-steps", "250")
    page.click("#train")

    expect(run).to_contain_text("Saved as values", timeout=120_000)
    _, plain, learnt = (text[:20].strip() for text in run.locator(".sample").last.locator("p").all_inner_texts())
    question = run.locator(".sample strong").last.inner_text()
    assert learnt != plain
    assert learnt.startswith("The <b")  # as every statement does

    page.click("#library tbody[data-value=values]")
    expect(page.locator("#soft-prompt-details")).to_contain_text("A deep prefix of 12 slots")
    for name in ("#inspect", "#move", "text=Download for KoboldAI"):
        expect(page.locator(name)).to_be_hidden()
    page.get_by_role("radio", name="Examples or text").click()
    page.locator("#soft-prompt-details").get_by_role("button", name="Train further").click()
    expect(page.get_by_role("radio", name="Deep")).to_be_checked()
    expect(page.locator("#train-origin")).to_contain_text("will start from values")

    expect_in_chat(studio, "values", question, learnt)


def test_what_a_document_run_holds_is_shown_side_by_side(studio, server):  # noqa: F811
    """A tiny model can answer no question, so this run is a stored one."""
    questions = [Question("Who is <i>she</i>?", "She is Ada.", ["Ada"]), Question("When?", "In 1871.", ["1871"])]
    contexts = [
        ContextResult("The prefix", 64, 0.05, ["<b>Ada</b>", "Later"], [True, False]),
        ContextResult("The whole text", 640, 1.3, ["Ada", "1871"], [True, True]),
        ContextResult("Its first 64 tokens", 64, 0, [], [], "It could not be tried."),
        ContextResult("Nothing", 0, 0.04, ["Eve", "Never"], [False, False]),
    ]
    stored = Run("notes", "llama-fp16", {"steps": 1}, "notes.txt", "document", id="20200101-000000-a", state="done")
    stored.recall, store = Recall(questions, contexts), RunStore(server.home / "data" / "training")
    store.save_examples(stored, "held-out", [])
    store.save(stored, {"best": np.zeros(1, np.float32)})
    page, table = studio.page, studio.page.locator("#studio-layout .recall")
    expect(table).to_be_attached()
    if not table.is_visible():  # another test's run is the latest
        page.get_by_text("What it holds").press("Enter")
    wanted = ["The prefix 1 of 2 64 0.05 s", "The whole text 2 of 2 640 1.30 s", "64 It could not be tried", "0 of 2 0"]
    expect(table.locator("tbody")).to_contain_text(wanted, use_inner_text=True)
    expect(table).to_contain_text("It saves 576 tokens of context (90%), and 1.25 s before a first reply.")
    table.get_by_text("The questions and replies").click()
    expect(table.locator(".sample").first).to_contain_text("Who is <i>she</i>?")
    expect(table.locator("section.right p")).to_have_text(["<b>Ada</b>", "Ada", "1871"])


def test_a_sweep_of_kinds_is_compared_and_its_lora_is_used(studio, server):  # noqa: F811
    page, table = studio.page, studio.page.locator("#evaluation")
    rows = "".join(f"What is {topic}?,{REPLY}\n" for topic in TOPICS)
    files = {"=a.csv": f"prompt,response\n{rows}".encode()}
    studio.upload("[data-upload=train-data]", files)
    expect(page.locator("#train-name input")).to_have_value("=a")
    page.click("#train-options button")
    expect(page.locator("#train-rank")).to_be_hidden()
    fill(page, "#train-vectors", "4 0")
    page.get_by_role("radio", name="LoRA").press("Enter")
    expect(page.locator("#train-rank")).to_be_visible()
    expect(page.locator("#train-vectors")).to_be_hidden()
    page.get_by_role("radio", name="Several").press("Space")
    page.locator("#train-kinds input").press("Backspace")
    expect(page.locator("#train-rank")).to_be_hidden()
    page.click("#train")
    expect(page.locator("#train-notice")).to_contain_text("vectors must be a whole number from 1")
    page.locator("#train-kinds input").press("Backspace")
    studio.choose_by_keys("#train-kinds", "LoRA")
    fill(page, "#train-vectors", "4")
    fill(page, "#train-steps", "8")
    fill(page, "#train-held_out", "2")
    fill(page, "#train-threads", "1")
    expect(page.locator("#train-sweep")).to_have_text("A sweep of 2 runs: =a-shallow, =a-lora.")
    page.locator("#train").press("Enter")

    expect(table).to_contain_text("llama-fp16, on 2 examples held out in training", timeout=180_000)
    assert sorted(table.locator("tbody th").all_inner_texts()) == ["=a-lora", "=a-shallow", "Nothing"]
    expect(table.locator("svg circle")).to_have_count(3)
    page.locator("#evaluation-options button").first.press("Enter")
    fill(page, "#evaluation-baseline", "Say <b>None</b>.")
    studio.upload("[data-upload=evaluation-data]", files)
    expect(page.locator("#evaluation-data")).to_contain_text("those of =a.csv")
    page.click("#evaluate")
    expect(table).to_contain_text(re.compile(r"System prompt.*Left out of every row: 6 of the 8 examples", re.DOTALL))
    expect(table.locator("tbody")).to_have_count(4)

    studio.choose("#evaluation-names", "peft")
    studio.choose_by_keys("#evaluation-names", "=a-lora")
    page.locator("#evaluate").press("Enter")
    expect(table.locator("tbody", has_text="peft")).to_contain_text("unchecked")
    with page.expect_download() as download:
        table.get_by_role("link", name="CSV").press("Enter")
    saved = {row["name"]: row for row in csv.DictReader(io.StringIO(download.value.path().read_text("utf-8-sig")))}
    loss = float(saved["'=a-lora"]["loss"])
    expect(table.locator("tbody", has_text="=a-lora")).to_contain_text(f"{loss:.3f}")

    page.locator("#run").get_by_role("button", name="Chat with it").click()
    expect(page.locator("#model-line")).to_contain_text("The LoRA =a-lora is applied")
    server.load("llama-fp16", lora="")
