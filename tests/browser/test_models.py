"""The Models tab, in Chromium. tests/ui/test_model_routes.py has what it says of each kind of model."""

import re
import shutil

import pytest
from playwright.sync_api import expect

from scripts.harness import STARTER
from tests.support.adapters import with_lora
from tests.support.client import wait_until
from tests.support.data import CHECKPOINTS, TINY_LLAMA
from tests.support.described_gguf import write_gemma4
from tests.support.hub import TOKEN

pytestmark = [pytest.mark.browser, pytest.mark.no_torch]


def row(page, name):
    return page.locator(f'#models-main [data-pick][data-name="{name}"]')


def expect_pane(page, name):
    expect(page.locator("#model-pane")).to_have_attribute("data-shows", name)


def test_load_with_one_click_and_with_options_then_rename_and_delete_by_keyboard(start_server, zoo, open_app):
    server = start_server()
    for name in ("mine-Q4_0.gguf", "mine-Q8_0.gguf"):
        shutil.copy(zoo / "llama.gguf", server.models / name)
    page = open_app(server).page
    page.click("#models-tab-button")
    card, pane, keys = page.locator("#model-card"), page.locator("#model-pane"), page.keyboard
    context = pane.get_by_label("Context length")

    row(page, "mine-Q4_0.gguf").get_by_role("button", name="Load mine").click()
    expect(card).to_contain_text(re.compile(r"mine-Q4_0\.gguf\s+Running on the processor, with room for about"))
    expect(row(page, "mine-Q4_0.gguf")).to_contain_text("In use")
    ours, track = (card.locator(part).last.bounding_box()["width"] for part in (".track .ours", ".track"))
    assert 0 < ours < track / 4

    page.get_by_role("button", name="Packages").press("Enter")
    expect(page.get_by_role("dialog", name="Packages")).to_contain_text(re.compile(r"llama\.cpp\s+ready"))
    keys.press("Escape")

    row(page, "llama-fp16").click()
    expect_pane(page, "llama-fp16")
    expect(pane.get_by_label("CPU threads")).to_be_hidden()
    pane.get_by_label("Loader").select_option("llama.cpp")
    expect(pane).to_contain_text("The fastest on a CPU")
    context.fill("<b>many")
    expect(page.locator("#load-plan")).to_contain_text("must be a whole number from 16 to 16,777,216, not '<b>many'")
    context.fill("9000")
    context.press("Enter")
    expect(card).to_contain_text("made for at most 2,048 tokens")
    context.fill("512")
    expect(page.locator("#load-plan")).to_contain_text("about 380 words")
    pane.get_by_role("button", name="Load", exact=True).click()
    expect(pane.get_by_role("button", name="Chat")).to_be_focused()
    expect(card).not_to_contain_text("made for at most")  # going on to something else has dismissed it
    pane.get_by_text("How it runs").click()
    expect(pane).to_contain_text(re.compile(r"repacked to F16.*[\d.]+ MiB used of [\d.]+ MiB planned", re.S))
    assert (server.info()["loader"], server.info()["context_length"]) == ("llama.cpp", 512)
    pid = server.info()["worker_pid"]
    card.get_by_role("button", name="Reload").click()
    wait_until(lambda: server.info()["worker_pid"] != pid)
    card.get_by_role("button", name="Use mine-Q4_0.gguf").click()
    card.get_by_role("button", name="Unload llama-fp16").click()
    expect(page.locator("#other-models")).to_have_count(0)
    expect_pane(page, "mine-Q4_0.gguf")
    expect(context).to_have_value("")

    page.get_by_label("Search your models").press_sequentially("gguf MINE")
    expect(page.locator("#catalog li")).to_have_text([re.compile(r"mine\s*2 versions.*Q4_0.*Q8_0", re.S)])
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        keys.press(key)
    expect_pane(page, "mine-Q8_0.gguf")
    expect(pane).to_be_focused()
    for key in ("Escape", "Tab", "Tab", "Enter", "Enter"):
        keys.press(key)
    keys.insert_text("mine-Q4_0.gguf")
    keys.press("Enter")
    expect(page.locator("#sheet .problem")).to_contain_text("already")
    keys.press("Control+a")
    keys.insert_text("mine too")
    keys.press("Enter")
    expect(page.get_by_role("button", name="mine too.gguf", exact=True)).to_be_focused()
    for key in ("Tab", "Tab", "Enter", "ArrowDown", "Enter"):
        keys.press(key)
    size = (server.models / "mine too.gguf").stat().st_size
    expect(page.locator("#sheet")).to_contain_text(f"This frees {size / 1024:.0f} KiB")
    expect(page.locator("#sheet").get_by_role("button", name="Cancel")).to_be_focused()
    keys.press("Tab")
    keys.press("Enter")
    expect(page.locator("#catalog .row")).to_have_count(1)
    assert [path.name for path in server.models.iterdir()] == ["mine-Q4_0.gguf"]

    page.set_viewport_size({"width": 390, "height": 800})
    row(page, "mine-Q4_0.gguf").locator(".pick").click()
    expect(page.locator("#catalog")).to_be_hidden()
    assert page.evaluate("window['models-tab'].scrollWidth") <= 390
    pane.get_by_role("button", name="Chat").click()
    details = page.locator("#model-line details p")
    expect(details).to_be_hidden()
    page.locator("#model-line summary").press("Enter")
    expect(details).to_contain_text("llama.cpp, F16, on CPU")
    expect(details).to_be_visible()

    (elsewhere := server.home / "elsewhere").mkdir()
    shutil.copy(CHECKPOINTS / "llama-llm-awq-v2" / "tiny-w4-g64-awq-v2.pt", elsewhere / "bare.pt")
    with_lora(TINY_LLAMA, server.home / "loras" / "style")
    page.set_viewport_size({"width": 1360, "height": 860})
    page.click("#models-tab-button")
    page.get_by_label("Search your models").fill("bare")
    expect(page.locator("#catalog")).to_contain_text("None of your models matches")
    page.locator("#models-layout .bar").get_by_role("button", name="Add a folder").click()
    keys.insert_text(str(elsewhere))
    keys.press("Enter")
    page.get_by_role("button", name="Set up bare.pt").click()
    expect_pane(page, "bare.pt")
    pane.get_by_label("Base model").fill("llama-fp16")
    pane.get_by_text("More options").click()
    expect(pane.get_by_label("LoRA scale")).to_be_hidden()
    pane.get_by_label("LoRA", exact=True).select_option("style")
    pane.get_by_label("LoRA scale").fill("0.5")
    pane.get_by_role("button", name="Load with these").click()
    expect(row(page, "bare.pt")).to_contain_text("In use")
    expect(pane).to_contain_text(re.compile(r"The LoRA style is applied, at scale 0\.5.*repacked to Q4_1", re.S))
    card.get_by_role("button", name="Unload", exact=True).click()
    expect(row(page, "bare.pt").get_by_role("button", name="Load bare.pt", exact=True)).to_be_visible()


def test_accept_a_small_relative_as_the_draft_model(start_server, open_app):
    server = start_server(zoo=None)
    write_gemma4(server.models / "large.gguf", layers=24, width=2048, inner=8192)
    write_gemma4(server.models / "small.gguf", layers=6, width=256, inner=512)
    page = open_app(server).page
    page.click("#models-tab-button")
    row(page, "large.gguf").click()
    expect(page.locator("#draft-offer")).to_contain_text("small.gguf is a small relative")
    page.get_by_role("button", name="Let it guess").press("Enter")
    expect(page.locator("#draft-offer")).to_be_hidden()
    expect(page.locator("#options-fold summary")).to_contain_text("1 set")
    expect(page.locator("#option-draft_model")).to_have_value("small.gguf")
    expect(page.locator("#option-draft_model")).to_be_focused()


def test_take_the_first_screens_offer_then_search_queue_pause_resume_and_load(start_server, hub, zoo, open_app):
    hub.publish(STARTER, zoo / "greeter")
    weights = (zoo / "llama.gguf").read_bytes()
    page = open_app(start_server(zoo=None)).page
    button = page.locator("#offer").get_by_role("button", name="Download and use it")
    offered = button.get_attribute("data-value").removeprefix("get ").removesuffix(":Q4_K_M")
    button.click()
    expect(page.locator("#offer .problem")).to_contain_text(offered)
    hub.repositories[offered] = dict.fromkeys(["m-UD-Q4_K_M.gguf", "m-Q8_0.gguf"], weights)
    button.press("Enter")
    expect(page.locator("#model-switcher input")).to_have_value(f"{offered}/m-UD-Q4_K_M.gguf")
    expect(page.locator("#offer")).to_have_count(0)

    hub.repositories["org/Tiny-Chat"] = dict.fromkeys(["a-Q4_K_M.gguf", "a-Q8_0.gguf", "a-F16.gguf"], weights)
    hub.gated.add("org/Tiny-Chat")
    hub.fetched.clear()
    page.click("#models-tab-button")
    page.get_by_role("button", name="Get more").click()
    search, pane, queue = (page.locator(f"#{name}") for name in ("hub-search", "hub-pane", "download-state"))
    expect(row(page, offered).get_by_role("button", name=re.compile("^Load"))).to_be_visible()
    search.fill("org/misspelt")
    expect(page.locator("#hub-results .problem")).to_contain_text("org/misspelt was not found")
    search.fill("chat tiny")
    expect(pane.locator(".best")).to_contain_text(re.compile(r"Q8_0\s*Recommended\s+\d+ KiB.*Fits", re.S))
    pane.get_by_role("button", name="Download F16").click()
    expect(queue.locator(".problem")).to_contain_text("is gated")
    pane.get_by_text("Access token", exact=True).click()
    pane.get_by_label("Access token").fill(TOKEN)
    hub.fault = "stall"
    queue.get_by_role("button", name="Try again").click()
    expect(queue).to_contain_text(re.compile(r"KiB of \d+ KiB"))
    pane.get_by_role("button", name="Download Q8_0").click()
    expect(queue).to_contain_text(re.compile(r"a-F16\.gguf.*a-Q8_0\.gguf.*Waiting for its turn", re.S))
    hub.fault = None
    queue.get_by_role("button", name="Pause").click()
    queue.get_by_role("button", name="Load it").click()
    expect(page.locator("#model-card h2")).to_have_text("org/Tiny-Chat/a-Q8_0.gguf")
    page.get_by_role("button", name="Your models").click()
    paused = row(page, "org/Tiny-Chat/a-F16.gguf")
    expect(paused).to_contain_text("Incomplete")
    paused.get_by_role("button", name="Resume").click()
    expect(paused.get_by_role("button", name="Load org")).to_be_visible()
    assert [(name, start > 0) for name, start in hub.fetched] == [
        ("a-F16.gguf", False), ("a-Q8_0.gguf", False), ("a-F16.gguf", True)
    ]  # fmt: skip
