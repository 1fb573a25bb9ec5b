"""Weights with no config, and files of 2023."""

import shutil
import struct

import gguf
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from loadstone.models.catalog.scan import Catalog
from tests.support import models, packing
from tests.support.client import assert_matches, complete, error_of, prompt_logprobs
from tests.support.data import CHECKPOINTS, TINY_LLAMA, TOKENS, copy_model, expected, outside

AWQ_FILE = CHECKPOINTS / "llama-llm-awq-v2" / "tiny-w4-g64-awq-v2.pt"
AWQ = expected("llama-llm-awq-v2")
KINDS = gguf.GGMLQuantizationType


@pytest.mark.parametrize("name", ["tiny-awq-v2.pt", "bench/qmodel.pth", "split"])
def test_bare_weights_are_listed_as_needing_a_base_model_which_is_remembered(server, zoo, name):
    (server.models / name).parent.mkdir(exist_ok=True)
    if name == "split":
        shutil.copytree(CHECKPOINTS / "llama-llm-awq-v2-per-tensor" / "tiny-w4-g64-awq-v2", server.models / name)
    else:
        shutil.copy(AWQ_FILE, server.models / name)
    listed = server.client.models.retrieve(name)
    assert (listed.status, listed.precision) == ("needs_base_model", "AWQ 4-bit")
    assert "--base-model" in error_of(server.try_load(name))
    server.load(name, base_model=str(zoo / "llama-fp16") if name == "split" else "llama-fp16")
    server.unload()
    assert_matches(server, AWQ, 0.015, model=name)


def test_the_base_model_lends_its_config_and_never_its_weights(start_server, tmp_path):
    (tmp_path / "models").mkdir()
    shutil.copy(AWQ_FILE, tmp_path / "models" / "a.pt")
    server = start_server("--model=a.pt", "--loader=fp32", f"--base-model={TINY_LLAMA}", "--wbits=3")
    assert_matches(server, AWQ, 0.002)
    assert "wbits is 3, but the tensors say otherwise" in server.info()["notes"][0]
    assert "config.json calls for [517, 128]" in error_of(server.try_load("a.pt", loader="auto", base_model="greeter"))
    assert "no folder named" in error_of(server.try_load("a.pt", base_model=str(CHECKPOINTS / "gpt2-fp16")))


def test_a_repository_as_the_base_model_is_fetched_once_without_its_weights(start_server, hub):
    hub.publish("org/base", TINY_LLAMA)
    server = start_server()
    shutil.copy(AWQ_FILE, server.models / "a.pt")
    server.load("a.pt", base_model="org/base")
    assert "model.safetensors" not in dict(hub.fetched)
    hub.repositories.clear()
    server.unload()
    assert_matches(server, AWQ, 0.015, model="a.pt")


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        (packing.oldest_gptq, {"bits": 3, "group_size": 10**6}),
        (packing.gptq_without_index, {"bits": 4, "group_size": 64}),
        (packing.gemm, {"group_size": 64}),
        (packing.gemv, {"group_size": 64}),
    ],
)
def test_an_old_file_equals_the_same_weights_in_todays_layout(server, layout, settings):
    old, new = server.home / layout.__name__, server.models / f"{layout.__name__}-today"
    today = packing.gptq if "gptq" in layout.__name__ else packing.gemv_fast
    for folder, write in ((old, layout), (new, today)):
        packing.packed_copy(TINY_LLAMA, folder, write, symmetric=False, **settings)
    state = {name: torch.tensor(values) for name, values in load_file(old / "model.safetensors").items()}
    state["model.layers.0.self_attn.o_proj.bias"] = torch.zeros(128)
    state["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16)
    torch.save(state, server.models / f"{old.name}-4bit.pt")
    assert server.load(f"{old.name}-4bit.pt", base_model="llama-fp16")["runtime"] == "ggml"
    assert prompt_logprobs(server, TOKENS) == prompt_logprobs(server, TOKENS, model=new.name)


def test_each_quantized_copy_in_a_folder_is_a_model(tmp_path):
    folder = copy_model(tmp_path / "m")
    shutil.copy(AWQ_FILE, folder / "a-4bit.pt")
    shutil.copy(CHECKPOINTS / "llama-gptq-4bit-g32" / "gptq_model-4bit-32g.safetensors", folder / "b.safetensors")
    torch.save({"scale": []}, folder / "intermediate.pth")
    kinds = {entry.name: entry.kind for entry in Catalog([tmp_path]).scan() if not entry.needs_base}
    assert kinds == {"m": "float", "m/a-4bit.pt": "awq", "m/b.safetensors": "gptq"}


def write_old_ggml(path, source, magic, version):
    """The tensors and the vocabulary of a GGUF, as llama.cpp's converter of 2023 wrote them."""
    reader, pieces = gguf.GGUFReader(source), models.pieces_of(source.with_suffix(""))
    names = {
        "token_embd": "tok_embeddings",
        "output_norm": "norm",
        "blk": "layers",
        "attn_norm": "attention_norm",
        "attn_q": "attention.wq",
        "attn_k": "attention.wk",
        "attn_v": "attention.wv",
        "attn_output": "attention.wo",
        "ffn_gate": "feed_forward.w1",
        "ffn_down": "feed_forward.w2",
        "ffn_up": "feed_forward.w3",
    }
    data = magic + (struct.pack("<I", version) if version else b"") + struct.pack("<7I", 512, 128, 256, 4, 2, 32, 1)
    for token in range(512):
        text = pieces.id_to_piece(token).replace("▁", " ").encode()
        text = bytes([token - 3]) if pieces.is_byte(token) else b"" if pieces.is_control(token) else text
        data += struct.pack("<I", len(text)) + text + (struct.pack("<f", pieces.get_score(token)) if version else b"")
    for tensor in reader.tensors:
        name = ".".join(names.get(part, part) for part in tensor.name.split(".")).encode()
        data += np.array([len(tensor.shape), len(name), tensor.tensor_type, *tensor.shape], "<u4").tobytes() + name
        data += bytes(-len(data) % 32 if magic == b"tjgg" else 0) + tensor.data.tobytes()
    path.write_bytes(data)
    return path


def current_gguf(folder, kind):
    return models.write_gguf(folder.with_suffix(".gguf"), models.with_sentencepiece(folder), kind=kind)


@pytest.mark.parametrize(
    ("magic", "version", "kind"),
    [(b"lmgg", 0, KINDS.F32), (b"fmgg", 1, KINDS.F16), (b"tjgg", 1, KINDS.F16), (b"tjgg", 3, KINDS.Q4_0)],
)
def test_an_old_ggml_file_equals_its_gguf(server, magic, version, kind):
    current = current_gguf(server.models / f"{magic.decode()}{version}", kind)
    old = write_old_ggml(server.models / f"ggml-{current.stem}.bin", current, magic, version)
    options = {"echo": True, "logprobs": 0, "max_tokens": 5}
    first, second = (complete(server, "A class 🙂 is defined", model=path.name, **options) for path in (old, current))
    assert (first.model, first.choices) == (old.name, second.choices)


def test_old_ggml_files_that_cannot_be_converted_are_explained(tmp_path):
    current = current_gguf(tmp_path / "m", KINDS.Q4_0)
    whole = write_old_ggml(tmp_path / "ggml-whole.bin", current, b"tjgg", 3).read_bytes()
    write_old_ggml(tmp_path / "ggml-early.bin", current, b"tjgg", 1)
    (tmp_path / "ggml-cut.bin").write_bytes(whole[:-9])
    (tmp_path / "ggml-whisper.bin").write_bytes(b"lmgg" + struct.pack("<7I", 51865, 1500, 384, 6, 4, 448, 384))
    for name, words in (("early", r"(Q4_0) in the ggjt 1"), ("cut", "cut short"), ("whisper", "other than Llama")):
        problem = Catalog([tmp_path]).get(f"ggml-{name}.bin").problem
        assert problem.startswith(f"ggml-{name}.bin")
        assert words in problem


def test_a_real_ggjt_vocabulary(tmp_path):
    shutil.copy(outside("gguf/ggml-vocab.bin"), tmp_path)
    assert "holds only a vocabulary" in Catalog([tmp_path]).get("ggml-vocab.bin").problem
