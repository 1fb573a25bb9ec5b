"""Whole runs, in processes of their own: saving, stopping, resuming, and the command."""

import json
import os
import re
import shutil
import signal
import subprocess
import threading

import numpy as np
import pytest
from safetensors.numpy import save_file

from loadstone.errors import BusyError, LoadstoneError
from loadstone.softprompts.mixing import Part
from loadstone.tasks import Task
from loadstone.training.examples import Dataset
from loadstone.training.runs import Run, RunStore
from loadstone.training.workbench import Comparison
from scripts.harness import command, command_environment
from tests.support.client import wait_until
from tests.support.data import DATA
from tests.support.training import EXAMPLES, REPLY, ended
from tests.support.warm_start import run_command

DATASET = Dataset("examples", "pairs", EXAMPLES)
OPTIONS = {"steps": 200, "vectors": 4, "device": "cpu", "threads": 1}


def test_a_stopped_run_keeps_its_best_step_and_resumes_as_if_it_had_not_stopped(shared):
    training, library = shared.training, shared.soft_prompts
    whole, _ = ended(training.start("whole", "llama-fp16", DATASET, "", OPTIONS | {"author": "Zoë"}))
    run, task = training.start("a: b", "llama-fp16", DATASET, "", OPTIONS)
    with pytest.raises(BusyError, match="Training a: b is not finished"):
        training.start("A: B", "llama-fp16", DATASET, "", OPTIONS)
    wait_until(lambda: run.best and run.best[0], 60)  # only a step that was checked can be kept
    assert "left" in task.detail
    training.stop()
    assert (task.state, run.state, run.saved_as) == ("cancelled", "unfinished", "a- b")
    assert (library.get("a- b").title, library.get("a- b").provenance["step"]) == ("a: b", run.best[0])
    assert 0 < run.best[0] <= len(run.losses) < 200

    with pytest.raises(LoadstoneError, match="keeps its seed"):
        training.resume("a: b", {"seed": 1})
    run, task = ended(training.resume("a: b", {}))
    assert (task.state, run.saved_as, run.losses, run.checks) == ("done", "a- b", whole.losses, whole.checks)
    assert library.get("a- b").prompt_embeds.tolist() == library.get("whole").prompt_embeds.tolist()
    assert (library.get("whole").author, library.get("whole").base_models) == ("Zoë", ("llama-fp16",))

    # llama.cpp, which was not trained on, finds the loss that the trainer did.
    result = Comparison("What is a string?", 0)
    shared.workbench.compare(Part("whole"), "llama-fp16", None, result, Task("Comparing"))
    found = result.losses.without / result.losses.tokens, result.losses.with_prompt / result.losses.tokens
    assert found == pytest.approx((whole.loss_without, whole.best[1]), abs=0.02)
    assert shared.models.current is None
    training.forget(whole.id)
    assert [stored.name for stored in training.runs.all()] == ["a: b"]
    with pytest.raises(LoadstoneError, match="The run that trained whole is no longer kept"):
        shared.workbench.compare(Part("whole"), "llama-fp16", None, Comparison("", 0), Task("Comparing"))
    with pytest.raises(LoadstoneError, match="peft was not trained here"):
        shared.workbench.compare(Part("peft"), "llama-fp16", None, Comparison("", 0), Task("Comparing"))


@pytest.mark.parametrize(
    ("count", "loss", "ending"),
    [
        (1, 0.61, "on 1 held-out question, {} is 0.61, against 1 with no soft prompt. That is too few to tell"),
        (16, 0.61, "on 16 held-out questions, {} is 0.61, against 1 with no soft prompt.$"),
        (16, 1.2, "is 1.2, against 1 with no soft prompt. So it does not help.$"),
    ],
)
def test_an_outcome_gives_its_count_and_claims_no_more_than_was_measured(count, loss, ending):
    run = Run("a", "model", {"steps": 4, "vectors": 16}, "questions", "system prompt", "Be brief.", loss_without=1)
    run.checks, run.held_out_count = [(0, 2), (4, loss)], count
    assert re.search(ending.format("the KL from the model under its system prompt"), run.outcome)


def test_a_diverging_run_says_so_and_saves_nothing(shared):
    before = shared.soft_prompts.names()
    run, task = ended(shared.training.start("wild", "llama-fp16", DATASET, "", OPTIONS | {"learning_rate": 10**5}))
    assert (task.state, run.state, shared.soft_prompts.names()) == ("failed", "failed", before)
    assert "diverged at step 1" in task.detail


def test_a_run_that_cannot_start_leaves_nothing(shared):
    (killed := shared.settings.data_dir / "training" / "20260101-000000-abcdef").mkdir(parents=True)
    os.utime(killed, (0, 0))
    run, task = ended(shared.training.start("a", "rwkv/v4.pth", DATASET, "", {"steps": 1}))
    assert run.notes == ["Its steps reach 4 of the 7 examples. Raise steps to use more."]
    assert "no backward pass" in task.detail
    assert list((shared.settings.data_dir / "training").iterdir()) == []


@pytest.mark.parametrize(
    ("name", "examples", "options", "words"),
    [
        ("PEFT", EXAMPLES, {}, "named PEFT already"),
        (" ", EXAMPLES, {}, "a name"),
        ("a", EXAMPLES[:1] * 9, {}, "only one example"),
        ("a", EXAMPLES, {"held_out": 8}, "leaves none"),
        ("a", EXAMPLES, {"start_from": "peft", "vectors": 3}, "has 16 vectors"),
        ("a", EXAMPLES, {"start_from": "peft", "start_text": "a"}, "starts from one thing"),
        ("a", EXAMPLES, {"learning_rate": float("nan")}, "learning_rate must be"),
        ("a", EXAMPLES, {"reply_length": 9}, "only for learning a system prompt"),
    ],
)
def test_what_can_be_refused_is_refused_before_it_starts(shared, name, examples, options, words):
    with pytest.raises(LoadstoneError, match=words):
        shared.training.start(name, "llama-fp16", Dataset("a", "", examples), "", options)
    assert not shared.jobs.all()


def test_version_1_of_a_run_and_of_its_soft_prompt_opens_whole(shared):
    shutil.copytree(DATA / "stored" / "training-v1", shared.settings.data_dir / "training")
    shutil.copy(DATA / "stored" / "softprompt-v1.zip", shared.settings.softprompt_dir)
    (run,), prompt = shared.training.runs.all(), shared.soft_prompts.get("softprompt-v1")
    assert (prompt.title, prompt.provenance["run"], prompt.provenance["step"]) == ("kept", run.id, run.best[0])
    assert prompt.prompt_embeds.tolist() == shared.training.runs.arrays(run)["best"].tolist()
    assert {example.turns[1].content for example in shared.training.runs.examples(run, "trained")} == {REPLY}
    assert "on 1 held-out example, the loss is" in run.outcome
    resumed, task = ended(shared.training.resume("kept", {}))
    assert (task.state, resumed.losses[: len(run.losses)], len(resumed.losses)) == ("done", run.losses, run.steps)


def occupy_the_lab(shared):
    """Returns the event that lets its job end."""
    release = threading.Event()
    shared.lab.start("Measuring", lambda *_: release.wait())
    return release


def test_a_run_that_waits_for_the_lab_has_no_files_and_is_cancelled_alone(shared):
    release = occupy_the_lab(shared)
    run, job = shared.training.start("a", "llama-fp16", DATASET, "", OPTIONS)
    assert job.waiting
    with pytest.raises(BusyError):
        shared.training.forget(run.id)
    job.stop()
    assert [one.state for one in shared.jobs.all()] == ["running", "cancelled"]
    assert not (shared.settings.data_dir / "training").exists()
    release.set()


def test_a_run_that_another_process_took_further_while_it_waited_is_left_as_it_is(shared):
    shutil.copytree(DATA / "stored" / "training-v1", shared.settings.data_dir / "training")
    release, runs = occupy_the_lab(shared), shared.training.runs
    started = shared.training.resume("kept", {})
    further = runs.get("kept")
    further.losses.append(1.0)
    runs.save(further, runs.arrays(further))
    release.set()
    _, job = ended(started)
    assert "trained further while this job waited" in job.detail
    assert runs.get("kept").losses == further.losses


def test_a_run_of_a_newer_version_is_left_alone(tmp_path):
    (tmp_path / "a").mkdir()
    save_file({"rows": np.ones(1)}, tmp_path / "a" / "run.safetensors", {"version": "3"})
    assert RunStore(tmp_path).all() == []
    assert (tmp_path / "a" / "run.safetensors").exists()


def test_the_command_from_a_file_to_an_export(tmp_path, zoo):
    def run(*words, status=0):
        done = run_command(tmp_path, "softprompt", *words, f"--model-dir={zoo}")
        assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
        return done.stdout + done.stderr

    data = tmp_path / "data.jsonl"
    data.write_text("\n".join(json.dumps({"messages": e.stored()["turns"]}) for e in EXAMPLES))
    train = ("train", "mine", f"--data={data}", "--model=llama-fp16")
    assert "8 examples, read as chat messages" in run(*train, "--preview")
    assert "There is no soft prompt" in run("list")

    words = command(tmp_path, "softprompt", *train, f"--model-dir={zoo}", "--steps=100000", "--vectors=3")
    ours, theirs = pytest.importorskip("pty").openpty()  # a pipe would be told of the progress only every 10 seconds
    with (
        subprocess.Popen(words, env=command_environment(), stdout=subprocess.PIPE, stderr=theirs, text=True) as process,
        open(ours) as terminal,
    ):
        os.close(theirs)
        wait_until(lambda: process.poll() is not None or [*(tmp_path / "data").glob("training/*/run.safetensors")], 60)
        assert "being trained" in run("resume", "mine", status=1)
        next(line for line in terminal if "Step" in line and int(line.split("Step")[1].split()[0]) > 50)
        process.send_signal(signal.SIGTERM)
        said = process.communicate()[0]
    assert re.search(r"on 1 held-out example.*too few to tell.*To go on: loadstone softprompt resume mine", said, re.S)
    assert "mine: 3 vectors, 128 wide, for llama-fp16" in run("list")
    assert re.findall(r"(?m)^ +(\d) #", run("inspect", "mine")) == ["1", "2", "3"]
    assert "Loss on 1 example that its training held out" in run("compare", "mine", "--message=Hi")
    assert "already" in run(*train, status=1)
    run("export", "mine", f"--peft={tmp_path / 'softprompts' / 'exported'}")
    assert "nothing is written over" in run("export", "mine", f"--kobold={data}", status=1)
    assert "exported: 3 vectors" in run("list")
