"""Sweeps: their plans, their refusals, and the command."""

import csv
import io
import json
import re
import shutil
from xml.etree import ElementTree

import pytest

from loadstone.cli import read_flags
from loadstone.errors import BusyError, LoadstoneError
from loadstone.training.examples import Dataset
from loadstone.training.sweeps import plan_sweep, start_sweep
from tests.support.data import DATA
from tests.support.training import EXAMPLES
from tests.support.warm_start import run_command
from tests.training.test_runs import occupy_the_lab


def test_names_tell_what_varies_and_each_kind_gets_only_its_own_options():
    given = {"seed": [5, 1, 5], "vectors": (8, 16), "kind": ["deep", "lora"], "rank": 4, "steps": [9], "author": None}
    common = {"steps": 9, "split_seed": 5}
    assert plan_sweep("a", given) == {
        **{
            f"a-deep-vectors{count}-seed{seed}": {"kind": "deep", "vectors": count, "seed": seed, **common}
            for count in (8, 16)
            for seed in (5, 1)
        },
        **{f"a-lora-seed{seed}": {"kind": "lora", "rank": 4, "seed": seed, **common} for seed in (5, 1)},
    }
    assert plan_sweep("a", {"vectors": [8, 8]}) == {"a": {"vectors": 8}}
    assert [*plan_sweep("a", {"learning_rate": [1, 0.1], "start": ["vocabulary"]})] == [
        "a-learning_rate1",
        "a-learning_rate0.1",
    ]


@pytest.mark.parametrize(
    ("name", "given", "words"),
    [
        ("a", {"vectors": [8, 0]}, "vectors must be a whole number from 1"),
        ("a", {"vectors": []}, "list for vectors is empty"),
        ("a", {"vector": [1, 2]}, "no option vector"),
        ("a", {"author": ["b", "c"]}, "author must be text"),
        ("a", {"seed": range(17)}, "17 runs, and a sweep has at most 16"),
        ("a", {"seed": range(10**9)}, "1,000,000,000 runs"),
        ("a", dict.fromkeys(("seed", "steps", "vectors"), range(1, 1001)), "1,000,000,000 runs"),
        (" ", {"seed": [0, 1]}, "Give the sweep a name"),
        ("a" * 160, {"seed": [0, 1]}, "shorter name"),
    ],
)
def test_a_bad_list_is_refused(name, given, words):
    with pytest.raises(LoadstoneError, match=words):
        plan_sweep(name, given)


def test_one_bad_run_keeps_all_from_starting(shared):
    def start(**given):
        return start_sweep(shared.training, shared.jobs, "a", "llama-fp16", Dataset("a", "", EXAMPLES), "", given)

    with pytest.raises(LoadstoneError, match=r"No run was started, as a-held_out8 cannot be.*leaves none"):
        start(held_out=[1, 8])
    with pytest.raises(LoadstoneError, match=r"a-shallow cannot be.*rank"):
        start(kind=["shallow", "deep"], rank=2)
    assert not shared.jobs.all()
    release = occupy_the_lab(shared)
    with pytest.raises(BusyError, match="takes 16 jobs and has 1"):
        start(seed=range(16))
    assert len(shared.jobs.all()) == 1
    release.set()


@pytest.mark.parametrize(
    "words", ["a --vectors 8 16 --kind DEEP", "--kind deep --vectors 8 16 a", "--vectors 8 16 --kind deep a"]
)
def test_the_name_may_stand_after_a_list(words, tmp_path):
    flags = read_flags(["softprompt", "train", *words.split(), f"--data-dir={tmp_path}"])
    assert (flags.name, flags.vectors, flags.kind) == ("a", [8, 16], ["deep"])


def test_the_command_sweeps_and_then_compares(tmp_path, zoo):
    def run(*words, status=0):
        done = run_command(tmp_path, "softprompt", *words, f"--model-dir={zoo}")
        assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
        return done.stderr if status else done.stdout

    shutil.copytree(DATA / "softprompts", tmp_path / "softprompts")
    data, plot = tmp_path / "data.jsonl", tmp_path / "plot.svg"
    data.write_text("\n".join(json.dumps({"messages": example.stored()["turns"]}) for example in EXAMPLES))
    said = run(
        "train",
        "=a",
        f"--data={data}",
        "--model=llama-fp16",
        "--steps=8",
        "--held-out=2",
        "--threads=1",
        "--seed",
        "0",
        "1",
    )
    # Had their seeds chosen what is held out, each would have trained on the other's examples.
    assert "llama-fp16, on 2 examples held out in training" in said
    assert "Left out" not in said
    assert len(re.findall(r"(?m)^=a-seed[01] +Shallow +16 +8 KiB +[\d.]+ +-[\d.]+ ± [\d.]+$", said)) == 2

    printed = run("evaluate", "=a-*", "peft", f"--data={data}", "--system-prompt=Be brief.", "--csv", f"--plot={plot}")
    rows = {row["name"]: row for row in csv.DictReader(io.StringIO(printed))}
    assert rows.keys() == {"Nothing", "System prompt", "'=a-seed0", "'=a-seed1", "peft"}
    assert {row["data"] for row in rows.values()} == {"2 examples of data.jsonl"}
    assert [rows["'=a-seed1"][key] for key in ("seed", "may_have_seen_data")] == ["1", "False"]
    assert (rows["peft"]["may_have_seen_data"], float(rows["'=a-seed1"]["change"]) < 0) == ("True", True)
    assert {title.text for title in ElementTree.parse(plot).iterfind(".//{*}title")} == {"=a-seed0", "=a-seed1", "peft"}


def test_the_command_reads_a_document_and_refuses_an_empty_one(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("The gate code is 7352. The keeper is Ottoline Quenby.", "utf-16")
    words = ("softprompt", "train", "a", f"--document={notes}", "--vectors", "8", "16", "--preview")
    said = run_command(tmp_path, *words).stdout
    assert re.search(r"2 statements.*\n  The gate code is 7352.\n.*\nA sweep of 2 runs: a-vectors8, a-vectors16", said)
    notes.write_text(" ")
    refused = run_command(tmp_path, *words)
    assert (refused.returncode, "no text" in refused.stderr) == (1, True)
