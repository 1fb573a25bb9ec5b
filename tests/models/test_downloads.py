"""Downloads, from a hub on loopback."""

import json
import shutil
from email.utils import formatdate

import pytest

from loadstone.errors import BusyError
from loadstone.jobs import Jobs
from loadstone.models.catalog.hub import DownloadError, repository_name
from loadstone.models.catalog.scan import Catalog
from loadstone.models.downloads import Downloads
from loadstone.tasks import Task
from scripts.harness import STARTER, free_port
from tests.support.client import say, wait_until
from tests.support.data import DATA, TINY_LLAMA
from tests.support.hub import TOKEN
from tests.support.models import GREETING

WEIGHTS = (TINY_LLAMA / "model.safetensors").read_bytes()


@pytest.fixture
def catalog(tmp_path, hub):
    hub.publish("org/tiny", TINY_LLAMA)
    return Catalog([tmp_path / "models"])


def download(catalog, *arguments):
    task = Downloads(catalog, Jobs()).start(*arguments)
    assert task.ended.wait(60)
    return task


def test_it_fetches_one_set_of_weights(catalog, hub):
    hub.repositories["org/tiny"] |= {"pytorch_model.bin": b"the same again", "onnx/model.onnx": b"and again"}
    assert download(catalog, "org/tiny").state == "done"
    entry = catalog.get("org/tiny")
    assert entry.problem is None
    assert {path.name: path.read_bytes() for path in entry.path.iterdir()} == {
        path.name: path.read_bytes() for path in TINY_LLAMA.iterdir()
    }


def test_a_cancelled_download_shows_progress_and_resumes_where_it_stopped(catalog, hub):
    hub.fault = "stall"
    task = Downloads(catalog, Jobs()).start("org/tiny")
    wait_until(lambda: any(part.stat().st_size > 100_000 for part in catalog.roots[0].rglob("model*.part")))
    assert 0 < wait_until(lambda: task.fraction) < 1
    task.cancel()
    assert task.ended.wait(5)
    entry = catalog.get("org/tiny")
    assert (task.state, entry.incomplete, entry.repository) == ("cancelled", True, "org/tiny")
    assert "model.safetensors" in entry.problem
    hub.fetched.clear()
    assert download(catalog, "org/tiny").state == "done"
    ((name, start),) = hub.fetched
    assert start > 100_000
    assert (entry.path / name).read_bytes() == WEIGHTS


def test_a_second_download_waits_and_the_same_one_is_refused(catalog, hub):
    hub.publish("org/other", TINY_LLAMA)
    hub.fault = "stall"
    downloads = Downloads(catalog, Jobs())
    first, second = downloads.start("org/tiny"), downloads.start("org/other")
    with pytest.raises(BusyError, match="Downloading org/other is not finished"):
        downloads.start("hf.co/org/other")
    wait_until(lambda: [*catalog.roots[0].rglob("model*.part")])
    assert second.waiting
    assert not (catalog.roots[0] / "org" / "other").exists()
    hub.fault = None
    first.cancel()
    assert second.ended.wait(60)
    assert (second.state, second.result) == ("done", "org/other")


def test_a_dropped_connection_is_picked_up(catalog, hub):
    hub.fault = "drop"
    assert download(catalog, "org/tiny").state == "done"
    assert catalog.get("org/tiny").files[0].read_bytes() == WEIGHTS


def test_damaged_bytes_never_pass_for_a_model(catalog, hub):
    hub.fault = "damage"
    assert "model.safetensors arrived damaged" in download(catalog, "org/tiny").detail
    assert catalog.get("org/tiny").incomplete


PAGE = b"<!DOCTYPE html><title>Guest Wi-Fi</title>Sign in", {"Content-Type": "text/html; charset=utf-8"}


@pytest.mark.parametrize("status", [200, 403])
def test_a_sign_in_page_is_called_that(catalog, hub, status):
    hub.interruptions["/api/"] = [(status, *PAGE)]
    assert "network may want you to sign in" in download(catalog, "org/tiny").detail


def test_a_sign_in_page_in_mid_download_costs_none_of_it(catalog, hub):
    half = len(WEIGHTS) // 2
    hub.interruptions["model.safetensors"] = [(200, WEIGHTS, {}, "drop"), (200, *PAGE)]
    assert "network may want you to sign in" in download(catalog, "org/tiny").detail
    assert download(catalog, "org/tiny").state == "done"
    assert [start for name, start in hub.fetched if name == "model.safetensors"] == [half]


def test_a_download_waits_for_a_busy_hub_and_goes_on(catalog, hub):
    hub.interruptions["/tree/"] = [(503, b"", {"Retry-After": formatdate(0, usegmt=True)})]
    hub.interruptions["model.safetensors"] = [(429, PAGE[0], PAGE[1] | {"Retry-After": "1"})]
    said, task = [], Task("Downloading")
    task.report = lambda detail, fraction=None: said.append(detail)
    Downloads(catalog, Jobs()).fetch("org/tiny", task)
    refused, again = (when for path, when in hub.asked if path.endswith("model.safetensors"))
    assert again - refused >= 1
    assert "Hugging Face is busy. Going on in 1 s" in said
    assert catalog.get("org/tiny").files[0].read_bytes() == WEIGHTS


def test_a_wait_of_hours_is_left_to_the_user(catalog, hub):
    hub.interruptions["/api/"] = [(429, b"", {"Retry-After": "7200"})]
    assert download(catalog, "org/tiny").detail.endswith("too many requests from here. Try org/tiny again in 2 h.")


def test_only_the_empty_file_of_a_folder_is_fetched_again(catalog, hub):
    folder = shutil.copytree(TINY_LLAMA, catalog.roots[0] / "org" / "tiny")
    (folder / "model.safetensors").write_bytes(b"")
    assert download(catalog, catalog.get("org/tiny").repository).state == "done"
    assert (hub.fetched, catalog.get("org/tiny").problem) == ([("model.safetensors", 0)], None)


def test_a_choice_among_gguf_files_brings_every_part_of_one_and_its_projector(catalog, hub):
    parts = ["Q8/m-00001-of-00002.gguf", "Q8/m-00002-of-00002.gguf"]
    hub.repositories["org/gguf"] = dict.fromkeys(["m-Q4.gguf", *parts, "mmproj.gguf"], b"GGUF")
    assert download(catalog, "org/gguf").detail.endswith(f": {parts[0]}, m-Q4.gguf.")
    assert download(catalog, "org/gguf", parts[0]).result == f"org/gguf/{parts[0]}"
    assert [name for name, _ in hub.fetched] == [*parts, "mmproj.gguf"]


def test_a_choice_among_files_that_are_each_a_model(catalog, hub):
    files = hub.repositories["org/tiny"]
    files |= dict.fromkeys(["a.safetensors", "b.safetensors"], files.pop("model.safetensors"))
    assert download(catalog, "org/tiny").detail.endswith(": a.safetensors, b.safetensors.")
    assert download(catalog, "org/tiny", "b.safetensors").state == "done"
    assert [path.name for path in catalog.get("org/tiny/b.safetensors").files] == ["b.safetensors"]


def test_a_gated_model_needs_its_token_which_is_not_stored(catalog, hub, tmp_path):
    hub.gated.add("org/tiny")
    assert "is gated" in download(catalog, "org/tiny").detail
    assert download(catalog, "org/tiny", None, TOKEN).state == "done"
    assert not any(TOKEN.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_an_unknown_repository_and_a_listing_that_leaves_its_folder(catalog, hub):
    assert "was not found" in download(catalog, "org/other").detail
    hub.repositories["org/tiny"]["../../escaped.json"] = b"{}"
    assert "outside its folder" in download(catalog, "org/tiny").detail
    assert not catalog.roots[0].exists()


def test_names_as_people_paste_them():
    for text in (" org/tiny\n", "https://huggingface.co/org/tiny/tree/main?x=1", "hf.co/org/tiny"):
        assert repository_name(text) == "org/tiny"
    for text in ("", "../x", "org/..", "a/b/c", "C:\\x"):
        with pytest.raises(DownloadError, match="not a repository name"):
            repository_name(text)


def test_version_1_of_the_download_note_opens(tmp_path):
    (tmp_path / "org" / "a").mkdir(parents=True)
    shutil.copy(DATA / "stored" / "download-v1.json", tmp_path / "org" / "a" / ".loadstone-download.json")
    (entry,) = Catalog([tmp_path]).scan()
    assert (entry.name, entry.incomplete, entry.repository) == ("org/a/m.gguf", True, "org/a")


@pytest.mark.ui
def test_an_empty_model_folder_gets_the_starter(start_server, hub, zoo):
    hub.publish(STARTER, zoo / "greeter")
    server = start_server(zoo=None)
    assert say(server) == GREETING
    assert server.info()["model_name"] == STARTER
    assert "a click away" in server.http.get("/ui/status").text
    assert {"model": STARTER} in [job["result"] for job in server.http.get("/v1/internal/jobs").json()["data"]]


@pytest.mark.ui
@pytest.mark.no_torch
def test_offline_it_starts_and_says_how_to_add_a_model(start_server, hub):
    server = start_server(zoo=None, environment={"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"})
    assert server.info()["model_name"] is None
    line = server.http.get("/ui/status").json()["html"]["model-line"]
    assert "cannot be reached" in line
    assert f"put its folder or GGUF file in {server.models}" in line


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "of-next-year"}, "no text generator"),
        ({"architectures": ["BertModel"]}, "does not write text"),
        ({"quantization_config": {"quant_method": "exl2"}}, "exl2 quantization"),
    ],
)
def test_a_model_that_could_not_be_loaded_is_refused_before_its_weights(catalog, hub, config, words):
    files = hub.repositories["org/tiny"]
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | config).encode()
    task = download(catalog, "org/tiny")
    assert (task.state, words in task.detail) == ("failed", True)
    assert (hub.fetched, catalog.scan()) == ([("config.json", 0)], [])
