"""Finding other apps' model folders, and knowing a model in one for theirs."""

import json
import shutil

import pytest

from loadstone.errors import LoadstoneError
from loadstone.models.catalog.places import usual_stores
from loadstone.models.catalog.scan import Catalog
from loadstone.models.model_folders import ModelFolders
from loadstone.preferences import Preferences
from loadstone.settings import Settings
from tests.support import models
from tests.support.ollama import add_model


def put(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    return target.write_text(source) if isinstance(source, str) else shutil.copy(source, target)


def folders_of(home, stores=()):
    settings = Settings((home / "own",), home, home, home / "data", home, stores=stores)
    preferences = Preferences(settings)
    catalog = Catalog(preferences.model_dirs, stores=stores)
    preferences.on_change = lambda: catalog.set_roots(preferences.model_dirs)
    return ModelFolders(settings, preferences, catalog), catalog


def test_each_apps_folder_is_found_offered_once_and_known_as_theirs(tmp_path):
    home, system, weights = tmp_path / "home", tmp_path / "system", models.write_gguf(tmp_path / "tiny.gguf")
    wanted = {
        tmp_path / "by variable": "Ollama",
        tmp_path / "by unit": "Ollama",
        system / "var/lib/ollama": "Ollama",
        tmp_path / "moved": "LM Studio",
        home / ".cache/lm-studio/models": "LM Studio",
        tmp_path / "hf/hub": "Hugging Face",
    }
    for number, store in enumerate([*[*wanted][:2], system / "var/lib/ollama/models"]):
        add_model(store, f"m{number}:latest", model=weights)
    put(
        f'[Service]\nEnvironment="OLLAMA_MODELS={tmp_path}/by unit"',
        system / "etc/systemd/system/ollama.service.d/a.conf",
    )
    put(f"{tmp_path / 'studio'}\n", home / ".lmstudio-home-pointer")
    put(json.dumps({"downloadsFolder": str(tmp_path / "moved")}), tmp_path / "studio/settings.json")
    put("{", home / ".lmstudio/settings.json")
    for place in ("moved/a/b", "home/.cache/lm-studio/models/c/d", "hf/hub/models--e--f/snapshots/1", "home/own"):
        put(weights, tmp_path / place / "tiny.gguf")
    put("{}", home / ".cache/huggingface/hub/models--g--h/snapshots/1/config.json")  # it holds no model
    environment = {"OLLAMA_MODELS": str(tmp_path / "by variable"), "HF_HOME": str(tmp_path / "hf")}

    folders, catalog = folders_of(home, usual_stores(home, environment, system))
    assert {offer.path: offer.app for offer in folders.offered()} == wanted
    for path in wanted:
        folders.add(str(path))
    assert folders.offered() == []
    assert {entry.name: entry.store for entry in catalog.scan()} == {
        **dict.fromkeys(("m0:latest", "m1:latest", "m2:latest"), "Ollama"),
        **dict.fromkeys(("a/b/tiny.gguf", "c/d/tiny.gguf"), "LM Studio"),
        "e/f/tiny.gguf": "Hugging Face",
        "tiny.gguf": None,
    }
    for inside, app in (("by unit/blobs", "Ollama"), ("hf/hub/models--e--f/snapshots/1", "Hugging Face")):
        assert [entry.store for entry in Catalog([tmp_path / inside]).scan()] == [app]


def test_a_folder_that_is_missing_or_vast_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("loadstone.models.model_folders._MOST_NAMES", 5)
    for number in range(6):
        put("", tmp_path / "vast" / "deep" / f"{number}.txt")
    folders, catalog = folders_of(tmp_path)
    for name, words in (("vast", "more than 5 files"), ("gone", "cannot be read"), ("a\0b", "whole path")):
        with pytest.raises(LoadstoneError, match=words):
            folders.add(f"{tmp_path}/{name}")
    assert catalog.roots == (tmp_path / "own",)
