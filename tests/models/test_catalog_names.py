"""Finding a model by its name: cheaply, and as the disk is now."""

import json
import os
import shutil
import sys
from collections import Counter

import pytest

from loadstone.errors import NotFoundError
from loadstone.models.catalog.scan import Catalog
from tests.support import models
from tests.support.data import copy_model, edit_json

LONG_AGO = 10**9


def aged(root):
    """As folders are that nobody has just written to."""
    for folder, _, _ in os.walk(root):
        os.utime(folder, (LONG_AGO, LONG_AGO))
    return root


def scanned(*roots):
    catalog = Catalog([aged(root) for root in roots])
    catalog.scan()
    return catalog


def names(catalog):
    return [entry.name for entry in catalog.scan()]


@pytest.fixture
def looks(monkeypatch):
    counts = Counter()
    for name in ("scandir", "stat"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a, name=name, real=real, **k: counts.update([name]) or real(*a, **k))
    return counts


@pytest.fixture
def crowded(tmp_path):
    for folder in [tmp_path, *(tmp_path / "notes" / str(number) for number in range(30))]:
        folder.mkdir(parents=True, exist_ok=True)
        for number in range(40):
            (folder / f"{number}.txt").touch()
    copy_model(tmp_path / "org" / "tiny")
    models.write_gguf(tmp_path / "one.gguf")
    return scanned(tmp_path)


@pytest.mark.parametrize("name", ["org/tiny", "ORG/Tiny", "org/tiny:latest", "one.gguf"])
def test_a_known_name_costs_a_look_at_its_own_files(crowded, looks, name):
    assert crowded.get(name).problem is None
    assert looks["scandir"] == 0
    assert looks["stat"] < 15


def test_an_unknown_name_costs_a_look_at_each_folder_and_at_no_file(crowded, looks):
    for number in range(10):
        with pytest.raises(NotFoundError):
            crowded.get(f"gpt-{number}")
    assert looks["scandir"] == 0
    assert looks["stat"] <= 10 * 34


def test_models_that_are_added_moved_and_removed_are_seen_at_once(crowded, tmp_path):
    assert crowded.find("notes/7/new") is None
    copy_model(tmp_path / "notes" / "7" / "new")
    assert crowded.get("notes/7/new").problem is None
    (tmp_path / "org").rename(tmp_path / "moved")
    assert crowded.find("org/tiny") is None
    assert crowded.get("moved/tiny").path == tmp_path / "moved" / "tiny"
    shutil.rmtree(tmp_path / "moved" / "tiny")
    (tmp_path / "one.gguf").unlink()
    assert (crowded.find("moved/tiny"), crowded.find("one.gguf")) == (None, None)


def test_files_that_are_overwritten_are_read_again(crowded, tmp_path):
    config = tmp_path / "org" / "tiny" / "config.json"
    before = config.stat()
    config.write_text(config.read_text().replace("2048", "4096"))
    os.utime(config, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` and rsync leave it
    assert crowded.get("org/tiny").context_length == 4096
    (tmp_path / "one.gguf").write_bytes(b"")
    assert "is empty" in crowded.get("one.gguf").problem


def test_a_drive_that_is_plugged_in_later_is_seen(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "drive").symlink_to(tmp_path / "mount")
    catalog = scanned(tmp_path / "models", tmp_path / "absent")
    copy_model(tmp_path / "mount" / "a")
    copy_model(tmp_path / "absent" / "b")
    assert (catalog.get("drive/a").problem, catalog.get("b").problem) == (None, None)


def test_a_cache_that_moves_to_another_revision_is_followed(tmp_path):
    cache = tmp_path / "hub" / "models--org--name"
    copy_model(cache / "snapshots" / "old")
    edit_json(copy_model(cache / "snapshots" / "newer") / "config.json", max_position_embeddings=99)
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text("old")
    os.utime(cache / "refs" / "main", (LONG_AGO, LONG_AGO))
    (tmp_path / "a-link").symlink_to(cache)
    catalog = scanned(tmp_path)
    (cache / "refs" / "main").write_text("newer")
    assert catalog.get("org/name").context_length == 99
    assert names(catalog) == ["org/name"]


def test_a_model_keeps_its_name_when_it_gains_a_link(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    copy_model(first / "org" / "model")
    copy_model(second / "other")
    (first / "old-link").symlink_to(copy_model(tmp_path / "outside"))
    os.utime(first / "old-link", (LONG_AGO, LONG_AGO), follow_symlinks=False)
    catalog = scanned(first, second)
    targets = {"a": first / "org" / "model", "b": first / "org", "c": second / "other", "d": tmp_path / "outside"}
    for link, target in targets.items():
        (first / link).symlink_to(target)
    assert names(catalog) == ["old-link", "org/model", "other"]
    found = [catalog.get(name).name for name in ("a", "b/model", "c:latest", "d")]
    assert found == ["org/model", "org/model", "other", "old-link"]
    assert catalog.folder("a") == first / "org" / "model"


def test_a_link_that_is_pointed_elsewhere_is_followed(crowded, tmp_path):
    link = tmp_path / "notes" / "3" / "current"
    link.symlink_to(tmp_path / "org" / "tiny")
    copy_model(tmp_path / "next")
    catalog = scanned(tmp_path)
    assert catalog.get("notes/3/current").name == "org/tiny"
    link.unlink()
    link.symlink_to(tmp_path / "next")
    assert catalog.get("notes/3/current").name == "next"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_not_utf_8_spoils_only_its_own_model(tmp_path):
    copy_model(tmp_path / "good")
    copy_model(tmp_path / "bad").rename(tmp_path / os.fsdecode(b"caf\xe9"))
    (tmp_path / "good" / os.fsdecode(b"r\xe9sum\xe9.gguf")).write_bytes(b"")
    listed = {entry.name: entry.problem for entry in Catalog([tmp_path]).scan()}
    json.dumps(listed, ensure_ascii=False).encode()
    assert listed.pop("good") is None
    assert list(listed) == ["caf\ufffd", "good/r\ufffdsum\ufffd.gguf"]
    assert all(problem.endswith("not UTF-8. Rename it.") for problem in listed.values())


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no colons in names")
def test_the_tag_latest_means_the_model_unless_one_is_so_named(crowded, tmp_path):
    assert crowded.get("org/tiny:latest").name == "org/tiny"
    assert crowded.find("org/tiny:7b") is None
    copy_model(tmp_path / "org" / "tiny:latest")
    assert crowded.get("org/tiny:latest").name == "org/tiny:latest"


@pytest.mark.parametrize("typed", ["org/tinny", "TINY", "tiy:latest"])
def test_an_unknown_name_gets_the_nearest_as_a_suggestion(crowded, typed):
    with pytest.raises(NotFoundError, match=f"no model named '{typed}' .* Try org/tiny.$"):
        crowded.get(typed)
