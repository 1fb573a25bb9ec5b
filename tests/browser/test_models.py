"""The Models tab, in Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect

from scripts.harness import STARTER
from tests.support.adapters import with_lora
from tests.support.client import wait_until
from tests.support.data import CHECKPOINTS, TINY_LLAMA
from tests.support.described import write_described
from tests.support.described_gguf import write_qwen3_moe
from tests.support.hub import TOKEN

pytestmark = pytest.mark.browser


def models_tab(open_app, server):
    page = open_app(server).page
    page.click("#models-tab-button")
    return page


def select(page, name):
    row = page.locator("#catalog").get_by_role("button", name=name, exact=True)
    if row.get_attribute("aria-pressed") == "false":  # or the heading would not show that the form has been filled
        row.click()
    expect(page.locator("#loaders h2")).to_have_text(f"Load {name}")


def test_load_with_options_see_the_route_and_unload(server, open_app):
    page = models_tab(open_app, server)
    card, context = page.locator("#model-card"), page.locator("#option-context_length input")
    select(page, "llama-fp16")
    expect(page.locator("#catalog .selected")).to_contain_text(re.compile(r"float16\s+llama\s+427K\s+\d+ KiB\s+2,048"))
    page.get_by_role("radio", name="llama.cpp").click()
    context.fill("many")
    page.click("#load")
    expect(page.locator("#load-notice")).to_contain_text("must be a whole number")
    context.fill("9000")
    expect(page.locator("#load-notice")).to_be_hidden()
    page.click("#load")
    expect(card).to_contain_text("made for at most 2,048 tokens")
    page.click("#chat-tab-button")
    page.locator("#model-line").get_by_role("button", name="Dismiss").press("Enter")
    expect(page.locator("#model-line .problem")).to_have_count(0)
    page.click("#models-tab-button")
    expect(card).not_to_contain_text("made for at most")
    page.click("#load")
    expect(card).to_contain_text("made for at most 2,048 tokens")
    page.get_by_role("radio", name="llama.cpp").press("ArrowLeft")  # going on to something else dismisses it too
    expect(page.get_by_role("radio", name="auto")).to_be_checked()
    expect(card).not_to_contain_text("made for at most")
    page.keyboard.press("ArrowRight")
    expect(page.get_by_role("radio", name="llama.cpp")).to_be_checked()
    context.fill("512")
    page.click("#load")
    expect(card).to_contain_text(
        re.compile(r"repacked to F16.*[\d.]+ MiB used of [\d.]+ MiB planned.*512 tokens", re.S)
    )
    assert server.info()["loader"] == "llama.cpp"

    select(page, "llama.gguf")
    expect(context).to_have_value("")
    expect(page.get_by_role("radio", name="fp16")).to_be_disabled()
    expect(page.locator("#loaders")).to_contain_text("Use llama.cpp or auto")

    pid = server.info()["worker_pid"]
    card.get_by_role("button", name="Reload").click()
    wait_until(lambda: server.info()["worker_pid"] != pid)
    card.get_by_role("button", name="Unload").click()
    expect(card).to_contain_text("No model is loaded")


def test_other_loaded_models_can_be_used_and_unloaded(server, open_app):
    server.http.post("/v1/internal/model/unload", json={"all": True})
    pid = server.load("greeter")["worker_pid"]
    server.load("gpt2-fp16")
    page = models_tab(open_app, server)
    others = page.locator("#other-models")
    expect(page.locator("#loaders h2")).to_have_text("Load gpt2-fp16")
    expect(page.locator("#other-models")).to_be_visible()
    expect(page.locator("#load-plan")).to_contain_text("tokens of context")
    expect(others).to_contain_text(re.compile(r"greeter\s+[\d.]+ MiB"))
    expect(page.locator("#catalog .badge.ready")).to_have_count(2)
    others.get_by_role("button", name="Use").click()
    expect(others).to_contain_text("gpt2-fp16")
    expect(page.locator("#loaders h2")).to_have_text("Load greeter")
    others.get_by_role("button", name="Unload").click()
    expect(others).to_have_count(0)
    assert (server.info()["model_name"], server.info()["worker_pid"]) == ("greeter", pid)


def test_a_model_is_offered_the_options_for_its_experts_and_its_rope(server, open_app):
    write_qwen3_moe(server.models / "30B.gguf")
    page = models_tab(open_app, server)
    plan = page.locator("#load-plan")
    select(page, "30B.gguf")
    page.fill("#option-n_cpu_moe input", "3")
    expect(plan).to_contain_text("n_cpu_moe has no effect, as no GPU is used.")
    select(page, "gpt2-fp16")
    for name in ("n_cpu_moe", "rope_scale"):
        expect(page.locator(f"#option-{name}")).to_be_hidden()
    expect(plan).not_to_contain_text("n_cpu_moe")
    (server.models / "30B.gguf").unlink()


def test_the_plan_follows_the_options(server, open_app):
    write_described(server.models / "8B", "8B")
    page = models_tab(open_app, server)
    plan, cap = page.locator("#load-plan"), page.locator("#option-cpu_memory input")
    expect(page.locator("#suggestions")).to_contain_text(re.compile(r"SmolLM2 360M\s*\d+ MiB, in"))
    select(page, "8B")
    page.get_by_role("radio", name="flexgen").click()
    page.fill("#option-context_length input", "4096")
    page.get_by_label("RAM, in GiB").fill("4")
    expect(plan).to_contain_text(re.compile(r"RAM.*of 4 GiB.*Cache 512 MiB.*Disk.*in its own files", re.S))
    ram, disk = (part.bounding_box()["width"] for part in plan.locator(".split span").all()[-2:])
    assert 2 < disk / ram < 5
    cap.fill("1")
    expect(plan).to_contain_text("cpu_memory allows 1 GiB")
    cap.fill("<b>lots")
    expect(plan).to_contain_text("cpu_memory cannot be '<b>lots'")
    shutil.rmtree(server.models / "8B")


def test_bare_weights_with_a_base_model_and_then_a_lora(server, open_app):
    shutil.copy(CHECKPOINTS / "llama-llm-awq-v2" / "tiny-w4-g64-awq-v2.pt", server.models / "bare.pt")
    with_lora(TINY_LLAMA, server.home / "loras" / "style")
    app = open_app(server)
    page, card = app.page, app.page.locator("#model-card")
    page.click("#models-tab-button")
    select(page, "bare.pt")
    expect(page.locator("#catalog .selected")).to_contain_text(re.compile("needs a base model.*AWQ 4-bit", re.S))
    expect(page.get_by_role("radio", name="gptq")).to_be_disabled()
    page.fill("#option-base_model input", "llama-fp16")
    page.click("#load")
    expect(card).to_contain_text("repacked to Q4_1")
    pid = server.info()["worker_pid"]
    app.choose_by_keys("#option-lora", "style")
    page.fill("#option-lora_scale input", "0.5")
    page.click("#load")
    expect(card).to_contain_text("The LoRA style is applied, at scale 0.5")
    assert server.info()["worker_pid"] == pid


def test_download_a_chosen_gguf_cancel_resume_and_load_it(start_server, hub, zoo, open_app):
    hub.repositories["org/gguf"] = dict.fromkeys(["a-Q4.gguf", "a-F16.gguf"], (zoo / "llama.gguf").read_bytes())
    hub.gated.add("org/gguf")
    hub.fault = "stall"
    page = models_tab(open_app, start_server())
    state = page.locator("#download-state")
    page.fill("#repository input", "org/misspelt")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("org/misspelt")
    page.fill("#repository input", "org/gguf")
    expect(page.get_by_role("alert")).to_have_count(0)
    page.fill("#token input", TOKEN)
    page.click("#download")
    page.get_by_role("button", name="a-F16.gguf").click()
    expect(state).to_contain_text(re.compile(r"KiB of \d+ KiB"))
    row = page.locator("#catalog tbody", has_text="org/gguf/a-F16.gguf")
    expect(row.locator(".badge")).to_have_text("downloading")
    expect(row).not_to_contain_text("Resume")
    state.get_by_role("button", name="Cancel").click()
    page.get_by_role("button", name="Resume").click()
    state.get_by_role("button", name="Load it").click()
    expect(page.locator("#model-card")).to_contain_text(re.compile(r"org/gguf/a-F16.gguf.*llama.cpp, F16", re.S))
    expect(page.locator("#loaders h2")).to_have_text("Load org/gguf/a-F16.gguf")
    expect(state).to_be_hidden()
    assert {name for name, _ in hub.fetched} == {"a-F16.gguf"}


def test_the_first_screen_offers_a_better_model(start_server, hub, zoo, open_app, tmp_path):
    hub.publish(STARTER, zoo / "greeter")
    server = start_server(zoo=None)
    app = open_app(server)
    button = app.page.locator("#offer").get_by_role("button", name="Download and use it")
    repository, file = button.get_attribute("data-value").removeprefix("get ").split(":")
    button.click()
    expect(app.page.locator("#offer .problem")).to_contain_text(repository)
    (folder := tmp_path / "published").mkdir()
    shutil.copy(zoo / "llama.gguf", folder / file)
    hub.publish(repository, folder)
    button.press("Enter")
    expect(app.page.locator("#model-switcher input")).to_have_value(f"{repository}/{file}")
    expect(app.page.locator("#offer")).to_have_count(0)
