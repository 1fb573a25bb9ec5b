"""`loadstone eval` and `loadstone quantize`."""

import csv
import io
import json
import math
import pydoc_data.topics
import shutil
from dataclasses import replace
from types import SimpleNamespace

import gguf
import llama_cpp
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from loadstone.errors import CancelledError, LoadstoneError
from loadstone.lab.evaluation import Subject, Text
from loadstone.lab.measurements import Measurements, as_csv
from loadstone.lab.quantizing import RECORD_NAME, quantize_to_gguf
from loadstone.lab.windows import Windowing
from loadstone.loaders.planner import stamp_of
from loadstone.tasks import Task
from scripts.harness import run_command
from tests.support import models
from tests.support.client import wait_until
from tests.support.data import DATA, TINY_LLAMA, copy_model, edit_json, read_json
from tests.support.soft_prompts import write_kobold

ENGLISH = pydoc_data.topics.topics["class"]
TEXT = Text("class.txt", ENGLISH, Windowing(window=100, windows=2, skip=70))


def evaluate(shared, *subjects, reference=None, text=TEXT):
    return list(shared.evaluation.run(subjects, reference, text, Task("Measuring")))


def quantize(shared, name, kind=None, task=None):
    return quantize_to_gguf(shared.models, name, kind, task or Task("Quantizing"))


def full_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))


@torch.no_grad()
def test_perplexity_kl_and_agreement_are_those_of_transformers(shared):
    model = AutoModelForCausalLM.from_pretrained(TINY_LLAMA, dtype=torch.float32)
    windows = torch.tensor(AutoTokenizer.from_pretrained(TINY_LLAMA).encode(ENGLISH)[:200]).view(2, 100)
    rows = model.get_input_embeddings()(torch.arange(40, 110))
    write_kobold(shared.settings.softprompt_dir / "long.zip", rows.numpy())

    def scored(before):
        inputs = torch.cat([before.expand(2, -1, -1), model.get_input_embeddings()(windows)], 1)
        logprobs = model(inputs_embeds=inputs).logits[:, -30:-1].log_softmax(-1)
        return logprobs, -logprobs.gather(2, windows[:, -29:, None]).flatten()

    (plain, losses), (prompted, prompted_losses) = scored(rows[:0]), scored(rows)
    subjects = Subject("llama-fp16", "llama.cpp", "long"), Subject("llama.gguf")
    reference, with_rows, as_gguf = evaluate(shared, *subjects, reference=Subject("llama-fp16", "fp32"))
    perplexity = losses.mean().exp().item()
    assert (reference.perplexity, reference.mean_kl) == (pytest.approx(perplexity, 1e-4), None)
    assert reference.perplexity_error == pytest.approx(perplexity * losses.std().item() / math.sqrt(58), 1e-3)
    assert with_rows.perplexity == pytest.approx(prompted_losses.mean().exp().item(), 5e-3)
    assert with_rows.mean_kl == pytest.approx((plain.exp() * (plain - prompted)).sum(-1).mean().item(), 0.02)
    same = (plain.argmax(-1) == prompted.argmax(-1)).float().mean().item()
    assert (with_rows.top_agreement, same < 1) == (pytest.approx(same, abs=0.02), True)
    assert (as_gguf.perplexity, as_gguf.mean_kl < 1e-4) == (pytest.approx(perplexity, 5e-3), True)
    assert shared.evaluation.measurements.all() == [reference, with_rows, as_gguf]
    assert list(shared.settings.offload_home("").iterdir()) == []


def test_what_cannot_be_measured_is_refused_before_anything_is(shared, monkeypatch):
    copy_model(other := shared.settings.model_dirs[0] / "other")
    definition = read_json(other / "tokenizer.json")["model"]
    numbers = definition["vocab"]
    numbers["s"], numbers["e"] = numbers["e"], numbers["s"]
    edit_json(other / "tokenizer.json", model=definition)
    write_kobold(shared.settings.softprompt_dir / "narrow.zip", [[1.0]])
    good = Subject("llama.gguf")
    for subject, text, words in [
        (Subject("other"), TEXT, "different vocabularies"),
        (good, replace(TEXT, content="Too short."), "Give more text"),
        (good, replace(TEXT, how=Windowing(10**6)), "smaller window"),
        (Subject("llama.gguf", "fp16"), TEXT, "does not open GGUF"),
        (Subject("llama.gguf", None, "narrow"), TEXT, "1 wide"),
    ]:
        with pytest.raises(LoadstoneError, match=words):
            evaluate(shared, good, subject, reference=good, text=text)
    full_disk(monkeypatch)
    with pytest.raises(LoadstoneError, match="Score fewer windows"):
        evaluate(shared, good, reference=good)
    assert shared.evaluation.measurements.all() == []


def test_version_1_of_a_measurement_opens_and_its_names_stay_text_in_a_spreadsheet(tmp_path):
    shutil.copy(DATA / "stored" / "measurement-v1.json", tmp_path / "1.json")
    (tmp_path / "2.json").write_text('{"version": 1}')
    (row,) = csv.DictReader(io.StringIO(as_csv(Measurements(tmp_path).all())))
    assert (row["model"], row["mean_kl"], row["perplexity"], len(row)) == ('\'=1+1, "a"', "0.25", "21.5", 23)


@pytest.mark.parametrize("make", [copy_model, models.with_sentencepiece])
def test_llama_cpp_runs_an_exported_file_and_tokenizes_as_the_original_does(shared, make):
    make(folder := shared.settings.model_dirs[0] / "tiny")
    made = quantize(shared, "tiny", "keep")
    tokenizer, theirs = AutoTokenizer.from_pretrained(folder), llama_cpp.Llama(str(made.entry.path), logits_all=True)
    text = pydoc_data.topics.topics["for"]
    tokens = tokenizer.encode(text)
    assert theirs.tokenize(text.encode()) == tokens
    assert theirs.metadata.get("tokenizer.chat_template") == tokenizer.chat_template
    theirs.eval(tokens[:20])
    wanted = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([tokens[:20]])).logits[0]
    assert theirs.scores[:20] == pytest.approx(wanted.detach().numpy(), abs=0.05)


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
    assert whole["text_tokens"] == len(AutoTokenizer.from_pretrained(TINY_LLAMA).encode(ENGLISH))
    assert (1e-4 < rounded["mean_kl"] < 0.2, rounded["file_bytes"] < whole["file_bytes"] * 0.6) == (True, True)


def test_packed_weights_are_exported_as_they_are_and_not_rounded_again(shared):
    packed = next(entry for entry in shared.catalog.scan() if entry.kind == "awq" and not entry.problem)
    with pytest.raises(LoadstoneError, match=r"quantized already.*type keep"):
        quantize(shared, packed.name, "Q4_0")
    made = quantize(shared, packed.name)
    kinds = {one.tensor_type.name for one in gguf.GGUFReader(made.entry.path).tensors if "attn_q.weight" in one.name}
    assert (kinds, "same codes" in made.record["notes"][0]) == ({"Q4_1"}, True)
    with pytest.raises(LoadstoneError, match="quantized already"):
        quantize(shared, made.entry.name, "Q2_K")


def test_a_changed_source_is_made_again_beside_the_first(shared, zoo):
    source = shutil.copy(zoo / "llama.gguf", shared.settings.model_dirs[0] / "own.gguf")
    first = quantize(shared, "own.gguf", "Q8_0")
    source.touch()
    assert (first.entry.name, quantize(shared, "own.gguf", "Q8_0").entry.path.parent.name) == (
        "own-Q8_0/own-Q8_0.gguf", "own-Q8_0-2",
    )  # fmt: skip


def test_a_record_of_version_1_is_reused(shared, zoo):
    (folder := shared.settings.model_dirs[0] / "earlier").mkdir()
    size = shutil.copy(zoo / "llama.gguf", folder / "a.gguf").stat().st_size
    shutil.copy(DATA / "stored" / "quantized-v1.json", folder / RECORD_NAME)
    edit_json(folder / RECORD_NAME, source="greeter", source_stamp=stamp_of(shared.catalog.get("greeter")), size=size)
    made = quantize(shared, "greeter", "Q8_0")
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
            quantize(shared, "endless", "Q4_K_M", task)
        outcomes.append(caught.value)

    task.start(work)
    wait_until(lambda: list(home.rglob("*.gguf")))
    assert [entry.name for entry in shared.catalog.scan()] == names
    task.cancel()
    task.ended.wait(30)
    full_disk(monkeypatch)
    with pytest.raises(LoadstoneError, match="of disk space"):
        quantize(shared, "endless")
    assert (len(outcomes), list(home.iterdir())) == (1, [])
