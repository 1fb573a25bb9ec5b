"""Searching the hub, choosing among a repository's files, and fetching them in ranges."""

import random
import shutil
from dataclasses import replace
from urllib.parse import parse_qs, urlsplit

import pytest
from huggingface_hub import HfApi, constants

from loadstone.jobs import Jobs
from loadstone.models.catalog import download
from loadstone.models.catalog.hub import look_up, search
from loadstone.models.catalog.manifest import read_manifests
from loadstone.models.catalog.quantizations import family_of, quantization_of
from loadstone.models.catalog.repository import DownloadError, HubModel, RemoteFile, Repository
from loadstone.models.catalog.scan import Catalog
from loadstone.models.downloads import Downloads
from loadstone.models.suggestions import recommend, recommend_file, suggest
from loadstone.units import GIB, MIB
from tests.models.test_projectors import write_projector
from tests.support.described import MACHINES, machine


@pytest.fixture
def hub(hub, monkeypatch):
    """For this process too, whose huggingface_hub has read its variables already."""
    address = hub.environment["HF_ENDPOINT"]
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    return hub


def repository(sizes):
    sizes = sizes if isinstance(sizes, dict) else dict.fromkeys(sizes, 1)
    files = {name: RemoteFile(name, int(size), "") for name, size in sizes.items()}
    return Repository("org/repo", "main", files, HubModel("org/repo"))


def names(variant):
    return [file.name for file in variant.files]


def test_a_search_is_huggingface_hubs_own_request_and_finds_language_models(hub):
    for name in ("a/Tiny-Chat-GGUF", "b/tiny-chat-GGUF", "c/tiny-chat-painter-GGUF", "d/other-GGUF"):
        hub.repositories[name] = {"m.gguf": b""}
    hub.repositories["e/tiny-chat"] = {"model.safetensors": b""}
    hub.gated.add("b/tiny-chat-GGUF")
    gguf = {"total": 4_000_000, "context_length": 8192, "chat_template": "{% if tools %}{% endif %}<think>"}
    hub.facts["b/tiny-chat-GGUF"] = {"downloads": 9, "pipeline_tag": "image-text-to-text", "gguf": gguf}
    hub.facts["a/Tiny-Chat-GGUF"] = {"gguf": {"total": "many", "chat_template": 5}}
    hub.facts["c/tiny-chat-painter-GGUF"] = {"pipeline_tag": "text-to-image"}

    first, second = search("chat tiny", only_gguf=True)
    assert first == HubModel("b/tiny-chat-GGUF", 9, 0, None, True, 4_000_000, 8192, ("vision", "tools", "reasoning"))
    assert second == HubModel("a/Tiny-Chat-GGUF")
    assert len(search("chat & tiny", only_gguf=False)) == 0
    assert len(search("chat tiny", only_gguf=False)) == 3
    for order, theirs in (("downloads", "downloads"), ("trending", "trending_score"), ("updated", "last_modified")):
        search("tiny", only_gguf=True, order=order)
        ours = parse_qs(urlsplit(hub.asked[-1][0]).query)
        list(HfApi().list_models(search="tiny", filter="gguf", sort=theirs, limit=40, expand=ours["expand"]))
        assert parse_qs(urlsplit(hub.asked[-1][0]).query) == ours


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((404, b"{}"), "give a model's whole name"),
        ((429, b"", {"Retry-After": "30"}), "again in 30 s"),
        ((200, b"<html>"), "sign in"),
        ((200, b'{"error": 1}'), "not Hugging Face's"),
    ],
)
def test_a_search_that_fails_says_why(hub, answer, words):
    hub.interruptions["/api/models?"] = [answer]
    with pytest.raises(DownloadError, match=words):
        search("tiny", only_gguf=True)


@pytest.mark.parametrize(
    ("name", "family", "quantization"),
    [
        ("unsloth/Qwen3.5-4B-GGUF/Qwen3.5-4B-UD-Q4_K_XL.gguf", "Qwen3.5-4B", "UD-Q4_K_XL"),
        ("a/b/Q8_0/gemma-4-31B-it-Q8_0-00001-of-00002.gguf", "gemma-4-31B-it", "Q8_0"),
        ("mistral-7b-instruct-v0.2.i1-IQ2_XXS.gguf", "mistral-7b-instruct-v0.2", "i1-IQ2_XXS"),
        ("openbmb/MiniCPM-V-4-gguf/ggml-model-f16.gguf", "MiniCPM-V-4", "F16"),
        ("smollm2:135m-instruct-q4_K_M", "smollm2:135m-instruct", "Q4_K_M"),
        ("Qwen/Qwen2.5-7B-Instruct-GPTQ-Int4", "Qwen2.5-7B-Instruct", ""),
        ("Qwen/QwQ-32B", "QwQ-32B", ""),
        ("f16.gguf", "f16.gguf", "F16"),
    ],
)
def test_names_of_quantizations(name, family, quantization):
    assert (family_of(name), quantization_of(name)) == (family, quantization)


def test_a_gguf_comes_with_one_projector_and_other_parts_are_no_models():
    parts = ["BF16/m-BF16-00001-of-00002.gguf", "BF16/m-BF16-00002-of-00002.gguf"]
    extras = ["mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf", "MTP/mtp-m-Q4_0.gguf", "imatrix_unsloth.gguf"]
    offered = repository([*parts, "m-UD-Q4_K_M.gguf", *extras])
    assert [*map(names, offered.variants())] == [[*parts, "mmproj-F16.gguf"], ["m-UD-Q4_K_M.gguf", "mmproj-F16.gguf"]]
    assert {offered.variant(asked).gguf for asked in ("q4_k_m", "UD-Q4_K_M", "latest")} == {"m-UD-Q4_K_M.gguf"}
    with pytest.raises(DownloadError, match="Choose one of the files"):
        offered.variant("Q5_K_M")
    two = repository([f"{start}v-{size}-Q8_0.gguf" for start in ("", "mmproj-") for size in ("3B", "7B")])
    assert [names(one)[1] for one in two.variants()] == ["mmproj-v-3B-Q8_0.gguf", "mmproj-v-7B-Q8_0.gguf"]


def test_a_folder_comes_with_its_processor_and_its_steps():
    wanted = ["config.json", "model.safetensors", "preprocessor_config.json", "processor_config.json",
              "chat_template.json", "additional_chat_templates/tool_use.jinja", "modules.json", "1_Pooling/config.json",
              "2_Dense/config.json", "2_Dense/model.safetensors"]  # fmt: skip
    (variant,) = repository([*wanted, "onnx/config.json", "2_Dense/pytorch_model.bin"]).variants()
    assert sorted(names(variant)) == sorted(wanted)


def test_the_recommended_file_follows_the_machine():
    sizes = {"Q2_K": 5, "Q3_K_S": 6, "Q3_K_M": 7, "Q4_0": 8.2, "Q4_K_M": 8.7, "Q6_K": 12, "Q8_0": 15, "BF16": 28}

    def best(hardware, scale=1.0):
        variants = repository({f"m-{tag}.gguf": size * scale * 1e9 for tag, size in sizes.items()}).variants()
        return (found := recommend_file(variants, hardware)) and found.quantization

    machines = MACHINES["24 GB"], MACHINES["8 GB"], machine(32, 4), machine(16), machine(8), machine(4)
    assert [*map(best, machines)] == ["Q4_K_M", "Q3_K_S", "Q4_K_M", "Q4_K_M", "Q2_K", None]
    assert best(machine(16), 0.02) == "Q8_0"


def test_suggestions_fit():
    def listed(hardware):
        return [(known.label, fit) for known, fit in suggest(hardware) if "embed" not in known.abilities]

    assert listed(machine(7)) == [("Qwen3.5 4B", "ram"), ("Qwen3.5 2B", "ram")]
    assert listed(MACHINES["8 GB"])[0] == ("Qwen3.5 9B", "gpu")
    assert listed(MACHINES["8 GB"])[-1] == ("Qwen3.6 35B A3B", "split")
    assert suggest(replace(machine(64), free_disk=MIB)) == []
    assert recommend(replace(machine(64), free_disk=GIB)) is None


def test_a_large_file_comes_in_bounded_ranges(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "_RANGE_BYTES", 100_000)
    hub.repositories["org/big"] = {"m.gguf": (data := random.Random(0).randbytes(250_000))}
    offered = look_up("org/big")

    def fetched(folder):
        download.download_files(offered, [*offered.files.values()], tmp_path / folder, None, lambda *_: None)
        return (tmp_path / folder / "m.gguf").read_bytes()

    assert fetched("whole") == data
    assert hub.ranges == ["bytes=0-99999", "bytes=100000-199999", "bytes=200000-249999"]
    hub.interruptions["m.gguf"] = [(206, data[:10], {"Content-Range": "bytes 0-9/250000"})] * 2
    with pytest.raises(DownloadError, match="another part of the file"):
        fetched("resumed")
    assert (fetched("resumed"), hub.ranges[3]) == (data, "bytes=10-100009")
    hub.heeds_ranges = False
    assert fetched("from a mirror") == data


def test_a_download_leaves_other_unfinished_ones_and_other_apps_folders_alone(hub, tmp_path, zoo):
    hub.repositories["org/gguf"] = dict.fromkeys(["a-Q4_0.gguf", "a-Q8_0.gguf"], (zoo / "llama.gguf").read_bytes())
    write_projector(projector := tmp_path / "mmproj-F16.gguf")
    hub.repositories["org/gguf"][projector.name] = projector.read_bytes()
    ours, theirs = tmp_path / "models" / "org" / "gguf", tmp_path / "theirs" / "org" / "gguf"
    shutil.copytree(zoo / "llama-fp16", theirs / "models--org--x" / "snapshots" / "abc")
    downloads = Downloads(Catalog([tmp_path / "models", tmp_path / "theirs"]), Jobs())
    hub.interruptions["a-Q8_0.gguf"] = [(500, b"")]
    failed, done = downloads.start("org/gguf", "Q8_0"), downloads.start("org/gguf", "latest")
    assert done.ended.wait(60)
    assert (failed.state, done.result) == ("failed", "org/gguf/a-Q4_0.gguf")
    assert done.done_bytes == (ours / "a-Q4_0.gguf").stat().st_size + projector.stat().st_size
    assert Catalog([tmp_path / "models"]).get(done.result).projector == ours / projector.name
    assert [manifest.gguf for manifest in read_manifests(ours)] == ["a-Q8_0.gguf"]
