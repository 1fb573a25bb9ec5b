"""Copies as GGUF, and what every copy has: a record, and a folder that is whole or absent."""

import json
import pydoc_data.topics
import shutil

import gguf
import llama_cpp
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from loadstone.errors import CancelledError, LoadstoneError
from loadstone.lab.quantizing import RECORD_NAME
from loadstone.models.planner import fingerprint_of
from loadstone.tasks import Task
from tests.support import models
from tests.support.client import wait_until
from tests.support.data import DATA, TINY_LLAMA, copy_model, edit_json, read_json
from tests.support.lab import ENGLISH, full_disk, quantize
from tests.support.warm_start import run_command


@pytest.mark.parametrize("make", [copy_model, models.with_sentencepiece])
def test_llama_cpp_runs_an_exported_file_and_tokenizes_as_the_original_does(shared, make):
    make(folder := shared.settings.model_dirs[0] / "tiny")
    made = quantize(shared, "tiny", "gguf", type="keep")
    tokenizer, theirs = AutoTokenizer.from_pretrained(folder), llama_cpp.Llama(str(made.entry.path), logits_all=True)
    text = pydoc_data.topics.topics["for"]
    tokens = tokenizer.encode(text)
    assert theirs.tokenize(text.encode()) == tokens
    assert theirs.metadata.get("tokenizer.chat_template") == tokenizer.chat_template
    theirs.eval(tokens[:20])
    wanted = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([tokens[:20]])).logits[0]
    assert theirs.scores[:20] == pytest.approx(wanted.detach().numpy(), abs=0.05)


@pytest.mark.slow
def test_the_commands_make_one_entry_reuse_it_and_measure_it(tmp_path):
    copy_model(tmp_path / "models" / "tiny")
    (tmp_path / "text.txt").write_bytes(ENGLISH.replace("\n", "\r\n").encode("utf-8-sig"))
    first, again = (run_command(tmp_path, "quantize", "tiny", "--method=gguf", "--type=q4_k_m") for _ in range(2))
    assert ("a multiple of 256" in first.stdout, "had been made already" in again.stdout) == (True, True)
    made = tmp_path / "models" / "tiny-Q4_K_M"
    assert sorted(path.name for path in (*made.parent.iterdir(), *made.iterdir())) == [
        RECORD_NAME, "tiny", "tiny-Q4_K_M", "tiny-Q4_K_M.gguf",
    ]  # fmt: skip
    record = read_json(made / RECORD_NAME)
    assert (record["source"], record["size"]) == ("tiny", (made / "tiny-Q4_K_M.gguf").stat().st_size)

    flags = "--reference=tiny", f"--text={tmp_path / 'text.txt'}", "--window=64"
    assert "8 windows of 64" in run_command(tmp_path, "eval", "tiny-Q4_K_M", *flags).stdout
    whole, rounded = json.loads(run_command(tmp_path, "eval", "--list", "--json").stdout)
    assert whole["text_tokens"] == len(AutoTokenizer.from_pretrained(TINY_LLAMA).encode(ENGLISH.strip("\n")))
    assert (1e-4 < rounded["mean_kl"] < 0.2, rounded["file_bytes"] < whole["file_bytes"] * 0.6) == (True, True)


def test_packed_weights_are_exported_as_they_are_and_not_rounded_again(shared):
    packed = next(entry for entry in shared.catalog.scan() if entry.kind == "awq" and not entry.problem)
    with pytest.raises(LoadstoneError, match=r"quantized already.*type keep"):
        quantize(shared, packed.name, "gguf", type="Q4_0")
    made = quantize(shared, packed.name, "gguf")
    kinds = {one.tensor_type.name for one in gguf.GGUFReader(made.entry.path).tensors if "attn_q.weight" in one.name}
    assert (kinds, "same codes" in made.record["notes"][0]) == ({"Q4_1"}, True)
    with pytest.raises(LoadstoneError, match="quantized already"):
        quantize(shared, made.entry.name, "gguf", type="Q2_K")


def test_a_changed_source_is_made_again_beside_the_first(shared, zoo):
    source = shutil.copy(zoo / "llama.gguf", shared.settings.model_dirs[0] / "own.gguf")
    first = quantize(shared, "own.gguf", "gguf", type="Q8_0")
    source.touch()
    assert (first.entry.name, quantize(shared, "own.gguf", "gguf", type="Q8_0").entry.path.parent.name) == (
        "own-Q8_0/own-Q8_0.gguf", "own-Q8_0-2",
    )  # fmt: skip


def test_a_record_of_version_1_is_reused(shared, zoo):
    (folder := shared.settings.model_dirs[0] / "earlier").mkdir()
    size = shutil.copy(zoo / "llama.gguf", folder / "a.gguf").stat().st_size
    shutil.copy(DATA / "stored" / "quantized-v1.json", folder / RECORD_NAME)
    edit_json(
        folder / RECORD_NAME, source="greeter", source_stamp=fingerprint_of(shared.catalog.get("greeter")), size=size
    )
    made = quantize(shared, "greeter", "gguf", type="Q8_0")
    assert (made.entry.name, made.is_new) == ("earlier/a.gguf", False)


def test_a_cancel_or_a_full_disk_leaves_nothing(shared, monkeypatch):
    home, names, task = (
        shared.settings.model_dirs[0],
        [entry.name for entry in shared.catalog.scan()],
        Task("Quantizing"),
    )
    outcomes = []

    def work(_):
        with pytest.raises(CancelledError) as caught:
            quantize(shared, "endless", "gguf", task=task, type="Q4_K_M")
        outcomes.append(caught.value)

    task.start(work)
    wait_until(lambda: list(home.rglob("*.gguf")))
    assert [entry.name for entry in shared.catalog.scan()] == names
    task.cancel()
    task.ended.wait(30)
    full_disk(monkeypatch)
    with pytest.raises(LoadstoneError, match="of disk space"):
        quantize(shared, "endless", "gguf")
    assert (len(outcomes), list(home.iterdir())) == (1, [])
