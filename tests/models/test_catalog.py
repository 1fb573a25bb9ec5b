"""Finding models by their contents, and saying what is wrong with those that cannot load."""

import codecs
import json
import os
import pickle
from contextlib import suppress

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from loadstone.errors import BadFileError
from loadstone.formats.gguf_header import read_gguf_header
from loadstone.formats.weights import list_tensors
from loadstone.models.catalog.scan import Catalog
from tests.support import models
from tests.support.client import assert_matches, error_of, say
from tests.support.data import TINY_LLAMA, copy_model, edit_json, expected, outside
from tests.support.models import GREETING

REFERENCE = expected("llama-fp16")
STATE = load_file(TINY_LLAMA / "model.safetensors")
PARAMETERS = sum(tensor.numel() for tensor in STATE.values())
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 4000000\n"


def only(folder):
    (entry,) = Catalog([folder]).scan()
    return entry


def sharded(folder, standard="model", suffix=".safetensors", save=save_file):
    (copy_model(folder) / "model.safetensors").unlink()
    files = {name: f"{standard}-0000{1 + index % 2}-of-00002{suffix}" for index, name in enumerate(STATE)}
    for file in set(files.values()):
        save({name: STATE[name] for name in STATE if files[name] == file}, folder / file)
    (folder / f"{standard}{suffix}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def small_gguf(path, architecture, with_tensor=True):
    writer = gguf.GGUFWriter(path, architecture)
    if with_tensor:
        writer.add_tensor("weight", np.zeros((4, 4), np.float32))
    return models.finish_gguf(writer, path)


def test_the_facts_come_from_the_headers(zoo):
    for name, kind, precision in (("llama-fp16", "safetensors", "float16"), ("llama.gguf", "gguf", "F16")):
        entry = Catalog([zoo]).get(name)
        assert (entry.format, entry.precision, entry.architecture) == (kind, precision, "llama")
        assert (entry.parameters, entry.context_length) == (PARAMETERS, 2048)
    assert entry.size == (zoo / "llama.gguf").stat().st_size
    assert Catalog([zoo]).get("gpt2-fp16").context_length == 256


@pytest.mark.parametrize("written", [4096.0, "4096"])
def test_a_length_that_was_edited_by_hand(tmp_path, written):
    assert only(copy_model(tmp_path / "m", max_position_embeddings=written)).context_length == 4096


def test_a_gguf_is_found_under_any_name(tmp_path):
    models.write_gguf(tmp_path / "sha256-blob")
    (tmp_path / "notes.txt").write_text("GGUF files go here")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert (only(tmp_path).name, only(tmp_path).problem) == ("sha256-blob", None)


def test_two_model_folders_with_one_name_keep_both(tmp_path):
    roots = [copy_model(tmp_path / root / "same").parent for root in "ab"]
    assert [(entry.name, entry.path.parent) for entry in Catalog(roots).scan()] == [
        ("same", roots[0]),
        ("same (2)", roots[1]),
    ]


def test_a_split_gguf_is_one_entry_and_a_missing_part_is_named(server):
    folder = server.models / "split"
    folder.mkdir()
    models.write_gguf(folder / "m.gguf", split_after=12)
    first, second = sorted(folder.iterdir())
    entry = only(folder)
    assert (entry.name, entry.parameters) == ("m-00001-of-00002.gguf", PARAMETERS)
    assert entry.size == first.stat().st_size + second.stat().st_size
    assert_matches(server, REFERENCE, 0.015, model="split/m-00001-of-00002.gguf")
    server.unload()
    second.unlink()
    assert only(folder).incomplete
    assert "Missing: m-00002-of-00002.gguf" in error_of(server.try_load("split/m-00001-of-00002.gguf"))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: path.write_text(LFS_POINTER), "Git LFS pointer"),
        (lambda path: path.write_text("<!DOCTYPE html><html>"), "web page"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: small_gguf(path, "llama", with_tensor=False), "has no tensors"),
        (lambda path: small_gguf(path, "flux"), "image model"),
        (lambda path: small_gguf(path, "clip"), "image encoder"),
        (lambda path: os.truncate(models.write_gguf(path), 100_000), "cut short"),
        (lambda path: path.write_bytes(outside("gguf/ggml-vocab-llama-spm.gguf").read_bytes()), "has no tensors"),
    ],
)
def test_a_file_that_is_no_model_is_called_what_it_is(server, make, words):
    server.load("greeter")
    make(server.models / "odd.gguf")
    message = error_of(server.try_load("odd.gguf"))
    assert "odd.gguf" in message
    assert words in message
    assert say(server) == GREETING


def test_missing_and_empty_shards_are_named(tmp_path):
    folder = sharded(tmp_path / "org" / "name")
    (folder / "model-00001-of-00002.safetensors").unlink()
    (folder / "model-00002-of-00002.safetensors").write_bytes(b"")
    entry = only(tmp_path)
    assert (entry.incomplete, entry.repository) == (True, "org/name")
    assert "model-00001-of-00002.safetensors, model-00002-of-00002.safetensors" in entry.problem


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    edit_json(sharded(tmp_path / "m") / "model.safetensors.index.json", weight_map={"a": "../other.safetensors"})
    assert "points outside" in only(tmp_path).problem


@pytest.mark.parametrize("loader", ["llama.cpp", "fp32"])
def test_pickled_shards_load(server, loader):
    sharded(server.models / f"bin-{loader}", "pytorch_model", ".bin", torch.save)
    server.load(f"bin-{loader}", loader=loader)
    assert_matches(server, REFERENCE, 0.015)


@pytest.mark.parametrize("loader", ["llama.cpp", "fp32"])
def test_json_files_as_windows_editors_save_them(server, loader):
    for path in copy_model(server.models / f"bom-{loader}").glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    server.load(f"bom-{loader}", loader=loader)
    assert_matches(server, REFERENCE, 0.015)


def test_a_hugging_face_cache_is_listed_once_and_loaded_in_place(server):
    cache = server.models / "hub" / "models--org--name"
    blobs = copy_model(cache / "blobs")
    for revision in ("a" * 40, "b" * 40):
        (cache / "snapshots" / revision).mkdir(parents=True)
        for blob in blobs.iterdir():
            (cache / "snapshots" / revision / blob.name).symlink_to(f"../../blobs/{blob.name}")
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text("a" * 40)
    before, entry = sorted(cache.rglob("*")), only(cache.parent)
    assert (entry.name, entry.path.name) == ("org/name", "a" * 40)
    assert_matches(server, REFERENCE, 0.015, model="org/name")
    assert (server.info()["model_name"], sorted(cache.rglob("*"))) == ("org/name", before)


def test_a_pickle_that_would_run_code_is_refused_unopened(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (copy_model(tmp_path / "m") / "model.safetensors").unlink()
    torch.save({"weight": MakesFolder()}, tmp_path / "m" / "pytorch_model.bin", pickle_module=pickle)
    assert "pytorch_model.bin holds more than tensors" in only(tmp_path).problem
    assert not (tmp_path / "ran").exists()


def test_an_encoder_decoder_is_explained(tmp_path):
    copy_model(tmp_path / "m", model_type="t5", is_encoder_decoder=True)
    assert "encoder-decoder model (t5)" in only(tmp_path).problem


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    state = {"a": torch.ones(2, 3, dtype=torch.bfloat16), "b": torch.ones(4, dtype=torch.int32)}
    torch.save(state, folder / "zip.bin")
    torch.save(state, folder / "legacy.bin", _use_new_zipfile_serialization=False)
    save_file(state, folder / "a.safetensors")
    small_gguf(folder / "a.gguf", "llama")
    return folder


@pytest.mark.parametrize("name", ["zip.bin", "legacy.bin", "a.safetensors"])
def test_each_container_lists_the_same_tensors(samples, name):
    found = {key: (info.dtype, info.shape) for key, info in list_tensors([samples / name]).items()}
    assert found == {"a": ("bfloat16", (2, 3)), "b": ("int32", (4,))}


@pytest.mark.parametrize("name", ["zip.bin", "legacy.bin", "a.safetensors", "a.gguf"])
@given(at=st.integers(0, 10**6), junk=st.binary(min_size=1, max_size=8))
def test_a_cut_file_is_always_refused_and_a_damaged_one_never_crashes(samples, name, at, junk):
    data, path = (samples / name).read_bytes(), samples / f"damaged-{name}"
    read = read_gguf_header if name.endswith("gguf") else lambda path: list_tensors([path])
    at %= len(data)
    path.write_bytes(data[:at])
    with pytest.raises(BadFileError, match=path.name):
        read(path)
    path.write_bytes(data[:at] + junk + data[at + len(junk) :])
    with suppress(BadFileError):
        read(path)
