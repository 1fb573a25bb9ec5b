"""The Lab tab."""

import csv
import zipfile

import pytest
from playwright.sync_api import expect

from tests.support.client import wait_until
from tests.support.lab import ENGLISH

pytestmark = pytest.mark.browser


@pytest.fixture
def lab(server, open_app):
    app = open_app(server)
    app.page.click("#lab-tab-button")
    app.choose("#lab-model", "llama-fp16")
    app.page.click("#lab-options button")
    return app


def run(page, state="done"):
    page.click("#lab-start")
    expect(page.locator(f"#lab-job [data-state={state}]")).to_be_visible(timeout=200_000)
    return page.locator("#lab-job")


def downloaded(page, name):
    with page.expect_download() as download:
        page.get_by_role("link", name=name).click()
    return download.value.path()


def test_one_button_makes_and_measures_copies_and_recommends_one(lab, server):
    page, rows = lab.page, lab.page.locator("#lab-table tbody")
    page.get_by_role("radio", name="Your files").click()
    expect(page.locator("#lab-texts")).to_contain_text("Choose files")
    lab.upload("[data-upload=lab-files]", {"<b>.txt": ENGLISH.encode()})
    expect(page.locator("#lab-texts")).to_contain_text("<b>.txt")
    page.fill("#lab-window input", "2000")
    expect(run(page, "failed")).to_contain_text("Give more text, or a smaller window")
    assert [*server.models.iterdir()] == []

    page.fill("#lab-window input", "64")
    expect(run(page)).to_contain_text("llama-fp16 and 5 copies were measured")
    expect(rows).to_have_count(6)
    assert len(server.http.get("/v1/internal/jobs").json()["data"][-1]["result"]["measurements"]) == 6
    expect(page.locator("#lab-table")).to_contain_text("8 windows of 64 tokens of <b>.txt")
    expect(page.locator("#lab-charts circle")).to_have_count(12)
    table = [*csv.DictReader(downloaded(page, "CSV").read_text("utf-8-sig").splitlines())]
    assert 0 < float(table[1]["mean_kl"]) < float(table[-1]["mean_kl"])
    page.fill("#lab-budget input", "1MiB")
    expect(page.locator("#lab-advice")).to_contain_text("None of them fits in 1 MiB")
    page.fill("#lab-budget input", "30000")
    expect(page.locator("#lab-advice")).to_contain_text("would be 30000 GiB")
    page.get_by_label("Memory budget, in GiB").fill("2")
    expect(page.locator("#lab-advice")).to_contain_text("With 2 GiB of RAM, run llama-fp16")
    chosen = page.locator("#lab-table .selected th").inner_text().split()[0]
    page.locator("#lab-advice").get_by_role("button", name="Chat with it").click()
    wait_until(lambda: (server.info()["model_name"] or "").startswith(chosen))

    page.click("#lab-tab-button")
    page.once("dialog", lambda dialog: dialog.accept())
    page.locator("#lab-table").get_by_role("button", name="Forget").click()
    expect(rows).to_have_count(0)


def test_jobs_wait_behind_a_training_run_and_are_cancelled_in_their_tabs(lab, server):
    def train(name):
        order = {"kind": "train", "name": name, "model": "llama-fp16", "data": ENGLISH, "options": {"steps": 10**5}}
        return server.http.post("/v1/internal/jobs", json=order).raise_for_status().json()

    def listed():
        return [(job["state"], job["waiting"]) for job in server.http.get("/v1/internal/jobs").json()["data"][-3:]]

    page = lab.page
    train("first")
    expect(run(page, "waiting")).to_contain_text("Waiting for its turn, after “Training first”")
    assert train("second")["waiting"]
    mistaken = {"kind": "calibrate", "model": "llama-fp16", "options": {"sample": 2}}
    assert server.http.post("/v1/internal/jobs", json=mistaken).status_code == 400
    assert listed() == [("running", False), ("running", True), ("running", True)]
    page.locator("#lab-job").get_by_role("button", name="Cancel").click()
    expect(page.locator("#lab-job")).to_be_hidden()

    page.click("#studio-tab-button")
    expect(page.locator("#run-queue")).to_contain_text("Training second")
    page.locator("#run-queue").get_by_role("button", name="Cancel").click()
    expect(page.locator("#run-queue")).to_be_hidden()
    assert listed() == [("running", False), ("cancelled", False), ("cancelled", False)]
    page.locator("#run").get_by_role("button", name="Stop").click()
    wait_until(lambda: listed()[0] == ("cancelled", False))


def test_cancel_a_quantization_then_calibrate(lab, server):
    page, before = lab.page, sorted(server.models.iterdir())
    page.get_by_role("radio", name="Quantize").click()
    lab.choose_by_keys("#lab-method", "GPTQ")
    page.fill("#lab-group_size input", "96")
    expect(run(page, "failed")).to_contain_text("Use 128 or 64")
    page.fill("#lab-group_size input", "")
    run(page, "running").get_by_role("button", name="Cancel").click()
    expect(page.locator("#lab-job")).to_contain_text("It was cancelled")
    assert sorted(server.models.iterdir()) == before

    page.get_by_role("radio", name="Calibrate").click()
    expect(page.locator("#lab-start")).to_have_text("Calibrate")
    page.fill("#lab-samples input", "2")
    expect(run(page)).to_contain_text("calibrated on 2 samples of 256 tokens of text that the model wrote")
    assert len(server.http.get("/v1/internal/jobs").json()["data"][-1]["result"]["layers"]) == 2
    expect(page.locator("#lab-calibration svg")).to_have_count(3)
    assert "key_stats.pth" in zipfile.ZipFile(downloaded(page, "Download the statistics")).namelist()
    assert "Its cache is rounded to 8 bits." in server.load("llama-fp16", loader="fp32", cache_8bit=True)["notes"]
