"""Calibration text from files, chats, data sets and the model itself. No data set is fetched: each is a local copy."""

import gzip
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from loadstone.errors import LoadstoneError
from loadstone.lab.corpus import Corpus
from loadstone.lab.data_sets import DataSet
from loadstone.lab.sources import context_for
from loadstone.lab.texts import Draw
from loadstone.lab.windows import Windowing
from loadstone.settings import Limits
from loadstone.tasks import Task
from tests.support.data import TINY_LLAMA

LINES = [f"Line {number} of the text." for number in range(3000)]
JSONL = "".join(json.dumps({"text": line, "meta": {"pile_set_name": "a"}}) + "\n" for line in LINES).encode()


def drawn(shared, corpus, samples=6, seed=0, model="llama-fp16"):
    found = shared.lab.texts.samples(
        context_for(shared.models, model, {}, Task("Drawing")), Draw(corpus, samples, 32, seed)
    )
    assert [len(sample) for sample in found] == [32] * samples
    return AutoTokenizer.from_pretrained(TINY_LLAMA).batch_decode(found)


def parquet(column):
    pq.write_table(pa.table({column: ["", *LINES]}), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("count", [30, 3000])
def test_samples_come_from_all_over_the_text_never_twice_and_by_the_seed(shared, count):
    corpus = Corpus.of_files([("a.txt", "\r\n".join(LINES[:count]).encode("utf-16"))], Limits())
    first, again, other = (drawn(shared, corpus, seed=seed) for seed in (0, 0, 1))
    numbers = [int(number) for text in first for number in re.findall(r"Line (\d+) of", text)]
    assert (first == again != other, len({*numbers}), max(numbers) - min(numbers) > count / 3) == (
        True,
        len(numbers),
        True,
    )


def test_old_line_ends_give_the_same_text():
    assert Corpus.of_files([("a.txt", b"One\r\rTwo\r")], Limits()).documents == ("One\n\nTwo",)


def test_conversations_are_spelt_as_the_chat_spells_them(shared):
    rows = "prompt;response\n" + "Who?;Me.\n" * 20
    template = AutoTokenizer.from_pretrained(TINY_LLAMA).apply_chat_template
    wanted = template([{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Me."}], tokenize=False)
    assert wanted[wanted.index("Who?") : wanted.index("Me.")] in "".join(
        drawn(shared, Corpus.of_files([("a.CSV", rows.encode())], Limits()))
    )


@pytest.mark.parametrize(
    ("name", "file", "data"),
    [
        ("c4", "en/c4-train.00000-of-01024.json.gz", gzip.compress(JSONL)),
        ("WikiText2", "wikitext-2-raw-v1/train-00000-of-00001.parquet", parquet("text")),
        ("pileval", "val.jsonl.zst", pa.compress(JSONL, "zstd", asbytes=True)),
        ("ptb", "ptb.train.txt", "".join(f" {line} \n" for line in LINES).encode()),
        ("somebody/corpus", "data/validation-00000-of-00001.parquet", parquet("content")),
        ("somebody/sheet", "train.csv", "\n".join(["Text", *LINES]).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) and "." not in value else "",
)
def test_a_data_set_is_read_from_its_start_and_no_further(tmp_path, name, file, data):
    (path := tmp_path / "a copy" / file).parent.mkdir(parents=True)
    path.write_bytes(data)
    assert DataSet(name, tmp_path / "a copy").read(190, lambda *_: None) == LINES[:10]


def test_a_data_set_reaches_the_samples_and_a_bad_one_is_explained(shared, tmp_path):
    (folder := tmp_path / "copy").mkdir()
    (folder / "train.parquet").write_bytes(parquet("text"))
    assert all("of the text" in text for text in drawn(shared, Corpus.of_data_set(DataSet("a/b", folder))))
    (folder / "train.parquet").write_bytes(parquet("question"))
    for name, copy, words in [
        ("a/b", folder, "its columns are question"), ("ptb", None, "folder that holds ptb.train.txt"),
        ("c4", folder, "has no en/c4-train"), ("../x", None, "not a data set's name"),
        ("c4", tmp_path / "[a]", "for a pattern"),
    ]:  # fmt: skip
        with pytest.raises(LoadstoneError, match=words):
            DataSet(name, copy).read(10, lambda *_: None)


def test_the_model_writes_its_own_once_and_another_to_be_measured_on(shared, monkeypatch):
    first = drawn(shared, Corpus(), 20)
    measured = shared.lab.texts.to_measure("llama-fp16", Corpus(), Windowing(32, 20), Task("Writing"))
    assert (len({*first}) > 15, sum(text in measured.content for text in first) < 5) == (True, True)
    monkeypatch.setattr(shared.models, "trial", None)
    assert drawn(shared, Corpus(), 20) == first
