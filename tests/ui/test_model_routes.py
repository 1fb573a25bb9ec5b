"""What the Models tab says of each model, and the options that it offers."""

import re
import shutil
from contextlib import closing, suppress
from dataclasses import replace

import gguf
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from loadstone.errors import ForbiddenError
from loadstone.models import forecasts, planner
from loadstone.models.catalog.abilities import abilities_of
from loadstone.models.fit import fit_of_plan, fit_of_size
from loadstone.models.loaders.memory_budget import NoRoomError
from loadstone.people import Person, acting_as
from loadstone.ui import model_routes
from loadstone.ui.memory_bars import planned_bars
from loadstone.units import GIB
from tests.support.data import CHECKPOINTS, copy_model
from tests.support.described import MACHINES, machine, write_described
from tests.support.described_gguf import write_gemma4, write_gemma4_e2b, write_qwen3_moe, write_qwen35
from tests.support.planning import described_state, plan_on


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    with closing(described_state(tmp_path_factory.mktemp("tab"))) as shared:
        folder = shared.settings.model_dirs[0]
        write_described(folder / "8B", "8B")
        write_qwen3_moe(folder / "moe-Q4_0.gguf")
        write_gemma4(folder / "gemma.gguf")
        for name in ("qwen-Q4_0.gguf", "Qwen-UD-Q4_K_XL.gguf"):
            write_qwen35(folder / name)
        shutil.copy(CHECKPOINTS / "llama-llm-awq-v2" / "tiny-w4-g64-awq-v2.pt", folder / "bare.pt")
        copy_model(folder / "models--org--cached" / "snapshots" / "abc")
        (folder / "<b>broken.gguf").write_text("Not one")
        yield shared


@pytest.fixture
def client(state, monkeypatch):
    def on(hardware):
        for module in (forecasts, planner, model_routes):
            monkeypatch.setattr(module, "hardware_without", lambda *_: hardware)
        return TestClient(app, base_url="http://test/ui/models")

    monkeypatch.setattr(forecasts, "_FRESH_SECONDS", -1)
    app = FastAPI()
    app.include_router(model_routes.model_routes(state))
    return on


def rows(client, **query):
    """Each row's name, and its text."""
    while not (answer := client.get("list", params=query).json())["is_complete"]:
        pass
    found = re.findall(r'data-name="([^"]+)" data-pick="model">(.*?)</div>', answer["html"], re.S)
    return {name: " ".join(re.sub(r"<[^>]+>", " ", html).split()) for name, html in found}


def offered(client, name, **form):
    html = client.post("pane", json={"name": name, **form}).json()["load-form"]
    return {*re.findall(r'<div class="option" >\s*<label for="option-(\w+)"', html)}


def test_the_list_is_grouped_sorted_searched_and_says_what_fits(client):
    listed = rows(small := client(machine(10)))
    assert [*listed] == [
        "8B", "bare.pt", "org/cached", "gemma.gguf", "moe-Q4_0.gguf", "qwen-Q4_0.gguf", "Qwen-UD-Q4_K_XL.gguf",
        "&lt;b&gt;broken.gguf",
    ]  # fmt: skip
    assert listed["8B"] == "8B float16 8B · safetensors 15 GiB Fits if rounded Load"
    assert listed["Qwen-UD-Q4_K_XL.gguf"] == "UD-Q4_K_XL GGUF 4.7 GiB Fits in RAM Load"
    assert listed["moe-Q4_0.gguf"].endswith("Very slow here Load")
    assert listed["bare.pt"].endswith("Needs a base Set up")
    assert listed["&lt;b&gt;broken.gguf"].endswith("Unusable")
    assert "in Hugging Face" in listed["org/cached"]
    assert [*rows(small, order="largest", most=2)] == ["moe-Q4_0.gguf", "8B"]
    assert [*rows(small, words="q4_0 QWEN35", most=1)] == ["qwen-Q4_0.gguf", "Qwen-UD-Q4_K_XL.gguf"]
    assert "moe-Q4_0.gguf" not in rows(small, show="fits")
    assert "moe-Q4_0.gguf" in rows(client(machine(64)), show="fits")
    with acting_as(Person("bob", is_admin=False)), pytest.raises(ForbiddenError):
        small.get("list")


def test_models_are_planned_again_only_when_something_has_changed(state, client, monkeypatch):
    entries, planned, plan = state.catalog.scan(), [], state.models.planner.plan
    monkeypatch.setattr(state.models.planner, "plan", lambda one: planned.append(one.entry.name) or plan(one))

    def plans_on(hardware):
        client(hardware)
        planned.clear()
        lengths = state.selection.context_lengths.of(entries)
        return planned, dict(zip((entry.name for entry in entries), lengths, strict=True))["gemma.gguf"]

    plans_on(machine(32))
    assert plans_on(replace(machine(32), free_memory=29 * GIB)) == ([], 32768)
    state.models.remembered.loaded("gemma.gguf", "auto", {"context_length": 1000})
    assert plans_on(machine(32)) == (["gemma.gguf"], 1000)
    state.models.remembered.forget("gemma.gguf")
    assert "8B" in plans_on(machine(12))[0]


def test_only_the_options_that_apply_are_offered(state, client):
    for_gpus = {"device", "gpu_layers", "gpu_memory", "n_cpu_moe"}
    assert for_gpus <= offered(client(MACHINES["8 GB"]), "moe-Q4_0.gguf")
    assert "n_cpu_moe" not in offered(client(MACHINES["8 GB"]), "8B")
    plain = offered(cpu := client(machine(32)), "moe-Q4_0.gguf")
    assert {"context_length", "threads", "rope_scaling"} <= plain
    assert not plain & {*for_gpus, "lora", "lora_scale", "rope_scale", "base_model", "precision", "vision"}
    set_ones = {"rope_scaling": "yarn", "gpu_layers": "0"}
    assert offered(cpu, "moe-Q4_0.gguf", loader="auto", options=set_ones) - plain == {
        "rope_scale", "yarn_orig_ctx", "gpu_layers"
    }  # fmt: skip
    state.settings.lora_dir.mkdir()
    (state.settings.lora_dir / "style.gguf").touch()
    assert {"base_model", "lora"} <= offered(cpu, "bare.pt")
    loaders = re.findall(
        r'<option value="([\w.]+)" \w* \w*>', cpu.post("pane", json={"name": "gemma.gguf"}).json()["load-form"]
    )
    assert loaders == ["auto", "llama.cpp"]
    assert "draft_model" not in offered(cpu, "gemma.gguf")
    small = write_gemma4_e2b(state.settings.model_dirs[0] / "small.gguf")
    state.catalog.scan()
    assert ["draft_model" in offered(cpu, name) for name in ("gemma.gguf", "moe-Q4_0.gguf")] == [True, False]
    tiny = write_gemma4(small.with_name("tiny.gguf"), layers=12, width=1024, inner=2048)
    state.catalog.scan()
    forms = [cpu.post("pane", json={"name": "gemma.gguf", "loader": "auto", "options": options}).json()["load-form"]
             for options in ({}, {"draft_model": "small.gguf"}, {"speculation": "off"})]  # fmt: skip
    assert [re.findall('data-draft="(.*?)"', form) for form in forms] == [["tiny.gguf"], [], []]
    tiny.unlink()
    small.unlink()
    state.catalog.scan()


def test_the_plan_follows_the_options(client):
    def pane(**options):
        form = {"name": "8B", "loader": "flexgen", "options": {"context_length": "4,096", **options}}
        return client(machine(32)).post("pane", json=form).json()

    capped = pane(cpu_memory="4", n_cpu_moe="left from another model")
    assert "Very slow here" in capped["load-plan"]
    assert re.search(r"of 4 GiB.*Cache 512 MiB.*Disk.*in its own files", capped["plan-details"], re.S)
    assert re.search(r"Too large.*cpu_memory allows 1 GiB", pane(cpu_memory="1")["load-plan"], re.S)


def test_a_bar_shows_use_against_capacity(state):
    card, ram = planned_bars(plan_on(state, MACHINES["24 GB"], "qwen-Q4_0.gguf").memory, MACHINES["24 GB"])
    assert (card.capacity, card.others, ram.capacity, ram.others) == (24 * GIB, 0, 64 * GIB, 2 * GIB)
    assert 100 * 4.2 / 24 < card.percent(card.ours) < 100 * 7 / 24  # 4.7 GiB of weights, less the embeddings


@pytest.mark.parametrize("name", ["qwen-Q4_0.gguf", "gemma.gguf", "moe-Q4_0.gguf"])
def test_the_fit_that_is_told_before_a_download_is_that_of_the_plan(state, name):
    for hardware in (machine(4), machine(12), machine(32), machine(32, 4), machine(32, 12), *MACHINES.values()):
        planned = "none"
        with suppress(NoRoomError):
            planned = fit_of_plan(plan_on(state, hardware, name, context_length=4096)).replace("disk", "none")
        assert fit_of_size(state.catalog.get(name).size, hardware) == planned, hardware


@pytest.mark.parametrize(
    ("template", "abilities"),
    [
        ("{% for message in messages %}You have no tools.{% endfor %}", ()),
        ("{%- if tools %}{{ tools | tojson }}{% endif %}", ("tools",)),
        ("{% if xml_tools %}{% endif %}{% if enable_thinking %}{% endif %}", ("tools", "reasoning")),
        ("{% if add_generation_prompt %}<think>{% endif %}", ("reasoning",)),
    ],
)
def test_abilities_come_from_the_template(state, tmp_path, monkeypatch, template, abilities):
    (folder := copy_model(tmp_path / "folder")).joinpath("chat_template.jinja").write_text(template)
    monkeypatch.setattr(gguf.GGUFWriter, "add_tokenizer_model", lambda writer, _: writer.add_chat_template(template))
    file = write_qwen35(tmp_path / "m.gguf")
    entries = type(state.catalog)([tmp_path]).scan()
    assert {entry.path: abilities_of(entry) for entry in entries} == {folder: abilities, file: abilities}
