"""Deleting, renaming and copying models."""

import os
import shutil
from dataclasses import replace

import gguf
import pytest

from loadstone.errors import BusyError, ForbiddenError, LoadstoneError
from loadstone.jobs import Job
from loadstone.models import library as module
from loadstone.models.catalog.belongings import belongings
from loadstone.models.catalog.manifest import Manifest, note_download
from loadstone.models.library import ModelLibrary
from loadstone.people import Person, acting_as
from tests.support.data import copy_model


@pytest.fixture
def library(shared):
    return ModelLibrary(shared.models, shared.jobs)


@pytest.fixture
def root(shared):
    return shared.catalog.roots[0]


@pytest.fixture
def put(root, zoo):
    def put_(name):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(zoo / "llama.gguf", root / name)

    return put_


def files(root):
    return sorted(path.relative_to(root).as_posix() for path in root.rglob("*") if not path.is_dir())


def split(zoo, path):
    reader = gguf.GGUFReader(zoo / "llama.gguf")
    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=len(reader.tensors) // 2 + 1)
    writer.add_block_count(2)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_a_loaded_folder_is_renamed_with_its_options_and_its_repack_and_then_deleted(shared, library, root):
    folder = copy_model(root / "org" / "tiny")
    (folder / "expected.json").unlink()
    shared.models.load("org/tiny", "llama.cpp", {"context_length": 256})
    shared.models.remembered.loaded("greeter", "auto", {"draft_model": "org/tiny"})
    (repacked,) = (shared.settings.cache_dir / "repacked").iterdir()
    inode, size = repacked.stat().st_ino, sum(path.stat().st_size for path in (repacked, *folder.iterdir()))

    assert library.rename("org/tiny", "mine").name == "mine"
    shared.models.wait_for_loads()
    assert [(one.name, one.runtime.context_length) for one in shared.models.residents] == [("mine", 256)]
    assert [path.stat().st_ino for path in repacked.parent.iterdir()] == [inode]
    assert (os.listdir(root), shared.models.remembered.choice("greeter")[1]) == (["mine"], {"draft_model": "mine"})

    (root / "mine" / "my notes.txt").write_text("Mine")
    deletion = library.delete("mine")
    assert (deletion.size, deletion.kept, files(root)) == (size, ("my notes.txt",), ["mine/my notes.txt"])
    assert (shared.models.residents, [*repacked.parent.iterdir()]) == ([], [])
    remembered = shared.models.remembered
    assert (remembered.choice("mine"), remembered.choice("greeter")) == (("auto", {}), ("auto", {}))


def test_files_among_others(shared, library, root, zoo, put):
    put("org/repo/a-Q4.gguf")
    split(zoo, root / "org" / "repo" / "b.gguf")
    assert library.rename("org/repo/b-00001-of-00002.gguf", "c.gguf").name == "c-00001-of-00002.gguf"
    assert library.rename("c-00001-of-00002.gguf", "big").name == "big/c-00001-of-00002.gguf"
    assert library.rename("org/repo/a-Q4.gguf", "qwen2.5").name == "qwen2.5.gguf"
    assert library.copy("qwen2.5.gguf", "gpt-3.5-turbo:latest").name == "gpt-3.5-turbo"
    assert library.copy("llama-fp16", "me/tiny").name == "me/tiny"
    assert library.delete("me/tiny").kept == ()
    assert files(root) == ["big/c-00001-of-00002.gguf", "big/c-00002-of-00002.gguf", "gpt-3.5-turbo", "qwen2.5.gguf"]
    for name in ("big", "gpt-3.5-turbo:latest", "qwen2.5.gguf"):
        library.delete(name)
    assert os.listdir(root) == []


def test_a_projector_goes_with_the_last_model_that_needs_it(shared, root, put):
    projector = root / "v" / "mmproj-F16.gguf"
    first, second = (replace(shared.catalog.get(str(put(name).relative_to(root))), projector=projector)
                     for name in ("v/a.gguf", "v/b.gguf"))  # fmt: skip
    projector.touch()
    assert belongings(first, [first, second], [root]).own == (first.path,)
    assert belongings(second, [second], [root]).own == (second.path, projector)


def test_of_a_link_only_the_link_goes(library, root, tmp_path, zoo, put):
    elsewhere = copy_model(tmp_path / "elsewhere")
    before = files(elsewhere)
    (root / "linked").symlink_to("../elsewhere")
    assert library.rename("linked", "org/linked").name == "org/linked"
    assert library.delete("org/linked").size == 0
    assert files(elsewhere) == before
    (root / "link.gguf").symlink_to(put("real.gguf"))
    with pytest.raises(LoadstoneError, match=r"link\.gguf is a link to the files of real\.gguf"):
        library.delete("real.gguf")
    assert library.delete("link.gguf").is_link
    assert files(root) == ["real.gguf"]


def test_an_unfinished_download_goes_with_its_pieces(shared, library, root, put):
    folder = put("org/repo/a.gguf").parent
    parts = ["Q8/b-00001-of-00002.gguf", "Q8/b-00002-of-00002.gguf"]
    note_download(folder, Manifest("org/repo", parts[0], parts))
    (folder / "Q8").mkdir()
    (folder / f"{parts[0]}.0123abcd.part").write_bytes(b"12345")
    assert library.delete(f"org/repo/{parts[0]}").size == 5
    assert [*folder.iterdir()] == [folder / "a.gguf"]


def test_what_is_refused_changes_nothing(shared, library, root, put, monkeypatch):
    put("a.gguf")
    put("b.gguf")
    copy_model(root / "models--org--cached" / "snapshots" / "abc")
    (root / "website").mkdir()
    (root / "website" / "config.json").write_text("{}")
    before = files(root)
    for change in (library.delete, lambda name: library.rename(name, "other")):
        with pytest.raises(ForbiddenError, match="belongs to Hugging Face"):
            change("org/cached")
        with acting_as(Person("bob", is_admin=False)), pytest.raises(ForbiddenError, match="Only an administrator"):
            change("a.gguf")
    with pytest.raises(LoadstoneError, match="has no model's files"):
        library.delete("website")
    for change in (library.rename, library.copy):
        for name in ("", "../x", "/tmp/x", "a\\b", ".hidden", "x//y", "nul", "a\0"):
            with pytest.raises(LoadstoneError, match="cannot be a model's name"):
                change("a.gguf", name)
        for name in ("b.gguf", "B.gguf", "greeter"):
            with pytest.raises(LoadstoneError, match="already"):
                change("a.gguf", name)
        with pytest.raises(LoadstoneError, match="could not be given that name"):
            change("a.gguf", "b.gguf/inside.gguf")
    with pytest.raises(LoadstoneError, match="would not work"):
        library.copy("a.gguf", "new/a.txt")
    job = Job("Training x")
    monkeypatch.setattr(job, "queue", "machine", raising=False)
    shared.jobs.submit(job, lambda task: task.cancelled.wait())
    with pytest.raises(BusyError, match="Training x is not finished"):
        library.delete("a.gguf")
    assert (files(root), sorted(os.listdir(root))) == (before, ["a.gguf", "b.gguf", "models--org--cached", "website"])


def test_a_large_copy_takes_no_room(library, root, put, monkeypatch):
    monkeypatch.setattr(module, "_SMALL", 0)
    assert library.copy(put("a.gguf").name, "b").path.samefile(root / "a.gguf")
    assert library.delete("b").size == 0
