"""Soft-prompt files. tests/runtimes/test_contract.py checks what the runtimes make of them."""

import base64
import codecs
import io
import json
import os
import pickle
import shutil
import tracemalloc
import zipfile
from contextlib import suppress
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from safetensors.torch import save
from transformers import AutoModelForCausalLM

from loadstone.engine.kv_prefix import KvShape
from loadstone.errors import BadFileError, LoadstoneError
from loadstone.settings import Limits
from loadstone.softprompts.control_vectors import control_vector_bytes
from loadstone.softprompts.kobold import kobold_bytes
from loadstone.softprompts.library import SoftPromptLibrary
from loadstone.softprompts.peft import peft_files
from loadstone.softprompts.reading import read_bytes, read_path
from loadstone.softprompts.soft_prompt import SoftPrompt
from tests.support.data import DATA, TINY_LLAMA, edit_json, mean_difference, outside, read_json
from tests.support.soft_prompts import npy_bytes, write_control_vector, write_kobold

ROWS = [[0.5, -1.0, 2.0], [0.25, 0.0, 8.0]]
LIMIT = 2**20
LIMITS = Limits(archive_member_bytes=LIMIT)


def read(path):
    return read_path(path.stem, path, LIMITS)


def mkultra(tensor, **metadata):
    pickled = tensor if isinstance(tensor, bytes) else pickle.dumps(tensor, 4)
    return json.dumps({"metadata": metadata, "tensor": base64.b64encode(pickled).decode()}).encode()


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA, zipfile.ZIP_BZIP2])
@pytest.mark.parametrize(("dtype", "order"), [("<f4", "C"), ("<f2", "C"), (">f4", "F"), ("<f8", "F")])
def test_a_zip_however_it_was_saved(tmp_path, compression, dtype, order):
    meta = codecs.BOM_UTF8 + '{"name": "Pirate",\r\n"author": "Zoë"}'.encode()
    path = write_kobold(tmp_path / "a.zip", npy_bytes(ROWS, dtype, order), meta, folder="in/", compression=compression)
    found = read(path)
    assert (found.prompt_embeds.tolist(), found.title, found.author) == (ROWS, "Pirate", "Zoë")


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (npy_bytes([[1.0], [np.nan]]), "NaN or infinite values, first in row 2"),
        (npy_bytes([1.0]), "two dimensions"),
        (npy_bytes([[{}]], object), "holds object values"),
        (npy_bytes(ROWS)[:-4], "cut short"),
        (b"text", "not a NumPy array"),
        (bytes(LIMIT + 1), "archive_member_bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tensor_is_named(tmp_path, tensor, words):
    with pytest.raises(BadFileError, match=rf"bad\.zip.*{words}"):
        read(write_kobold(tmp_path / "bad.zip", tensor))


@given(st.integers(0, 10**6), st.binary(min_size=1, max_size=4), st.booleans())
def test_a_damaged_zip_is_explained_or_read_right(tmp_path, at, junk, compressed):
    path = write_kobold(tmp_path / "a.zip", ROWS, "{}", compression=zipfile.ZIP_LZMA * compressed)
    data = path.read_bytes()
    at %= len(data)
    path.write_bytes(data[:at] + junk + data[at + len(junk) :])
    with suppress(BadFileError):
        assert read(path).prompt_embeds.tolist() == ROWS


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", ["plain", "batched", "a view", "a parameter"])
def test_what_torch_saved(dtype, shape):
    tensor = torch.tensor(ROWS, dtype=dtype)
    tensor = {
        "plain": tensor, "batched": tensor[None], "a parameter": torch.nn.Parameter(tensor),
        "a view": torch.cat([tensor.T * 0, tensor.T]).contiguous()[3:].T,
    }[shape]  # fmt: skip
    found = read_bytes("a", "a.JSON", codecs.BOM_UTF8 + mkultra(tensor, name="Sprawl", description="Noir"), LIMITS)
    assert (found.prompt_embeds.tolist(), found.title, found.description) == (ROWS, "Sprawl", "Noir")
    assert read_bytes("a", "a.safetensors", save({"any": tensor.contiguous()}), LIMITS).prompt_embeds.tolist() == ROWS


def test_a_published_mkultra_file_is_its_texts_embeddings():
    found = read(outside("mkultra/iotest.json"))
    assert (found.title, found.prompt_embeds.shape) == ("FromString", (2, 768))


@pytest.mark.parametrize("nested", [False, True])
def test_a_pickle_is_never_run(tmp_path, nested):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    class Hides:
        def __reduce__(self):
            return torch.storage._load_from_bytes, (pickle.dumps(Runs(), 2),)

    with pytest.raises(BadFileError, match="could run code"):
        read_bytes("a", "a.json", mkultra(pickle.dumps(Hides() if nested else Runs())), LIMITS)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("file", "data", "words"),
    [
        ("a.npy", npy_bytes([[[1.0]], [[2.0]]]), r"shape \[2, 1, 1\]"),
        ("a.npy", npy_bytes([[1]], int), "holds int64"),
        ("a.npy", npy_bytes([[1e300]], float), "NaN or infinite"),
        ("a.npy", b"", "is empty"),
        ("a.safetensors", save({"a": torch.ones(1, 1), "b": torch.ones(1, 1)}), r"2 tensors \(a, b\)"),
        ("a.safetensors", save({"a": torch.ones(0, 4)}), "two dimensions"),
        ("a.json", mkultra(torch.tensor([[float("nan")]])), "NaN"),
        ("a.json", mkultra(torch.ones(1).expand(2**20, 2**20)), "larger than its data"),
        ("a.json", mkultra(b"\x80\x04Nr\xff\xff\xff\x7f."), "memo index"),
        ("a.json", b'{"name": "a card"}', "not an mkultra soft prompt"),
        ("a.pdf", b"%PDF", "not a soft prompt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_of_any_format_is_named(file, data, words):
    with pytest.raises(BadFileError, match=f"{file}.*{words}"):
        read_bytes("a", file, data, LIMITS)


@given(st.integers(0, 10**6), st.binary(min_size=1, max_size=3), st.sampled_from([".json", ".npy", ".safetensors"]))
def test_any_damage_is_explained_or_leaves_finite_rows(at, junk, suffix):
    tensor = torch.tensor(ROWS)
    data = {".json": pickle.dumps(tensor), ".npy": npy_bytes(ROWS), ".safetensors": save({"a": tensor})}[suffix]
    at %= len(data)
    data = data[:at] + junk + data[at + len(junk) :]
    with suppress(BadFileError):
        rows = read_bytes("a", f"a{suffix}", mkultra(data) if suffix == ".json" else data, LIMITS).prompt_embeds
        assert (rows.ndim, rows.dtype, np.isfinite(rows).all()) == (2, np.float32, True)


@pytest.mark.parametrize("zip_format", [False, True])
def test_a_peft_adapter_with_pickled_weights_in_a_folder_or_a_zip(tmp_path, zip_format):
    folder = shutil.copytree(DATA / "softprompts" / "peft", tmp_path / "in" / "adapter")
    (folder / "adapter_model.safetensors").unlink()
    state = {"prompt_embeddings": torch.tensor(ROWS)}
    torch.save(state, folder / "adapter_model.bin", _use_new_zipfile_serialization=zip_format)
    shutil.make_archive(tmp_path / "adapter", "zip", tmp_path / "in")
    for path in (folder, tmp_path / "adapter.zip"):
        assert (read(path).prompt_embeds.tolist(), read(path).base_models) == (ROWS, ("llama-fp16",))


@pytest.mark.parametrize(
    ("config", "words"),
    [({"peft_type": "IA3"}, "IA3"), ({"peft_type": "PREFIX_TUNING"}, "do not describe its slots"),
     ({"peft_type": "LORA"}, "LoRA folder"), ({"num_transformer_submodules": 2}, "encoder")],
)  # fmt: skip
def test_other_peft_adapters_are_refused(tmp_path, config, words):
    edit_json(shutil.copytree(DATA / "softprompts" / "peft", tmp_path / "a") / "adapter_config.json", **config)
    with pytest.raises(BadFileError, match=words):
        read(tmp_path / "a")


def test_peft_loads_the_export_and_gives_the_same_logits(tmp_path):
    for name, data in peft_files(read(DATA / "softprompts" / "kobold-fp32.zip")).items():
        (tmp_path / name).write_bytes(data)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(TINY_LLAMA, dtype="float32"), tmp_path)
    reference = read_json(DATA / "softprompts" / "expected.json")
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([reference["prompt_ids"]])).logits[0, -1]
    assert mean_difference(logits.log_softmax(-1).tolist(), reference["next_token_logprobs"]) < 1e-4


def test_a_deep_prefix_keeps_what_is_said_of_it(tmp_path):
    slots, said = (
        np.arange(48, dtype=np.float32).reshape(24, 2).T,
        ("Hafen", "Zoë", "A guide", ("a/b", "c"), {"run": "7"}),
    )
    library = SoftPromptLibrary(tmp_path, LIMITS)
    found = library.get(library.add(SoftPrompt("harbour", slots, *said, kv_shape=KvShape(2, 3, 2))))
    assert (found.title, found.author, found.description, found.base_models, found.provenance) == said
    assert (found.prompt_embeds.tolist(), found.kv_shape) == (slots.tolist(), KvShape(2, 3, 2))


@pytest.mark.parametrize("as_folder", [False, True])
def test_a_large_prefix_is_listed_unread_and_then_read_once(tmp_path, as_folder):
    limits, slots = Limits(upload_bytes=LIMIT, archive_member_bytes=LIMIT), np.ones((256, 2**14), np.float32)
    library = SoftPromptLibrary(tmp_path, limits)
    for name, last in (("good", 2), ("nan", np.nan), ("huge", 1e5)):
        slots[-1, -1] = last
        library.add(SoftPrompt(name, slots, description="Long", kv_shape=KvShape(16, 4, 128)))
        if as_folder:
            shutil.unpack_archive(tmp_path / f"{name}.zip", tmp_path / name)
            (tmp_path / f"{name}.zip").unlink()
    tracemalloc.start()
    listed = {(entry.prompt.size, entry.prompt.description) for entry in library.entries()}
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert listed == {("a deep prefix of 256 slots", "Long")}
    assert peak < slots.nbytes / 2
    assert library.get("good").prompt_embeds.sum() == slots.size + 1
    assert library.get("good").kv_prefix is library.get("good").kv_prefix
    for name, words in (("nan", "NaN or infinite values, first in row 256"), ("huge", "values past 65,504")):
        with pytest.raises(BadFileError, match=words):
            library.get(name)
    assert [entry.name for entry in library.entries() if entry.problem] == ["huge", "nan"]
    with pytest.raises(BadFileError, match="prefix_bytes"):
        SoftPromptLibrary(tmp_path, Limits(prefix_bytes=LIMIT)).get("good")


def test_a_control_vector_as_llama_cpp_reads_and_writes_one(tmp_path):
    path = write_control_vector(
        tmp_path / "a.gguf", {"direction.3": [1, 2], "direction.1": [3, 4], "direction.1.b": [1, 1]}
    )
    assert read(path).prompt_embeds.tolist() == [[4, 5], [0, 0], [1, 2]]
    library = SoftPromptLibrary(tmp_path, LIMITS)
    library.add(replace(read(path), name="b", author="Zoë", base_models=("m",), provenance={"toward": "up"}))
    written, again = gguf.GGUFReader(tmp_path / "b.gguf"), library.get("b")
    assert written.get_field("general.architecture").contents() == "controlvector"
    assert {one.name: one.data.tolist() for one in written.tensors} == {
        "direction.1": [4, 5], "direction.2": [0, 0], "direction.3": [1, 2],
    }  # fmt: skip
    assert (again.author, again.base_models, again.provenance) == ("Zoë", ("m",), {"toward": "up"})
    for export in (kobold_bytes, peft_files):
        with pytest.raises(LoadstoneError, match="Export it as GGUF"):
            export(again)


@pytest.mark.parametrize(
    ("tensors", "architecture", "words"),
    [
        ({"direction.1": [1]}, "llama", "a model or a LoRA"),
        ({}, "controlvector", "of one length"),
        ({"direction.1": [1], "direction.2": [1, 2]}, "controlvector", "of one length"),
        ({"direction.1": [[1]]}, "controlvector", "one dimension"),
        ({"direction.0": [1]}, "controlvector", "direction.1 and up"),
        ({"direction.99999999": [1]}, "controlvector", "direction.1 and up"),
        ({"direction.1": [1, np.nan]}, "controlvector", "direction.1 in a.gguf has NaN"),
    ],
)
def test_a_bad_control_vector_is_named(tmp_path, tensors, architecture, words):
    with pytest.raises(BadFileError, match=words):
        read(write_control_vector(tmp_path / "a.gguf", tensors, architecture))


@given(st.integers(0, 250), st.binary(max_size=4), st.booleans())
def test_a_damaged_control_vector_is_explained_or_finite(at, junk, cut):
    data = control_vector_bytes(SoftPrompt("a", np.array(ROWS, np.float32), is_control_vector=True))
    at = at * len(data) // 250
    with suppress(BadFileError):
        found = read_bytes("a", "a.gguf", data[:at] + junk + (b"" if cut else data[at + len(junk) :]), LIMITS)
        assert np.isfinite(found.prompt_embeds).all()


def test_a_saved_zip_is_laid_out_as_koboldai_writes_one():
    prompt = SoftPrompt("a", np.asfortranarray(ROWS, np.float32), base_models=("org/m",), provenance={"step": 3})
    with zipfile.ZipFile(io.BytesIO(kobold_bytes(prompt))) as archive:
        members = [(member.filename, member.compress_type) for member in archive.infolist()]
        tensor, meta = np.load(io.BytesIO(archive.read("tensor.npy"))), json.loads(archive.read("meta.json"))
    assert members == [("tensor.npy", zipfile.ZIP_LZMA), ("meta.json", zipfile.ZIP_STORED)]
    assert (tensor.dtype, tensor.tolist()) == (np.float32, ROWS)
    assert meta == {"name": "a", "supported": ["org/m"], "description": "", "loadstone": {"version": 1, "step": 3}}
