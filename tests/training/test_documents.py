"""A document as a soft prompt: its statements, the judging of replies, its questions, and whole runs."""

import random
import textwrap

import pytest
from transformers import AutoTokenizer

from loadstone.errors import BadFileError, LoadstoneError, TooLargeError
from loadstone.settings import Limits
from loadstone.tasks import Task
from loadstone.training.document import questions
from loadstone.training.document.asking import Asker
from loadstone.training.document.examination import with_baselines
from loadstone.training.document.questions import make_quiz
from loadstone.training.document.recall import Question
from loadstone.training.document.text import Statement, read_text_document, split_statements
from scripts.harness import STARTER, link_starter
from tests.support.training import ended

GUIDE = """House notes

The boiler was serviced by Dr. Ames in 2021. It stands in the cellar. Bins. The green bin goes out on Mondays, e.g.
after dinner.

- Gate code: 7352
- The spare key is with Mrs. Okoro
"""


def read(text, name="notes.txt", encoding="utf-8"):
    return read_text_document(name, text.encode(encoding), Limits())


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-16", "\r\n"), ("utf-8-sig", "\r")])
def test_statements_make_sense_alone(encoding, newline):
    assert read(GUIDE.replace("\n", newline), encoding=encoding).statements == (
        Statement("The boiler was serviced by Dr. Ames in 2021. It stands in the cellar.", "House notes"),
        Statement("The green bin goes out on Mondays, e.g. after dinner.", "Bins."),
        Statement("- Gate code: 7352"),
        Statement("- The spare key is with Mrs. Okoro"),
    )


def test_the_width_of_a_page_changes_nothing():
    sentences = [f"The keeper of gate {number} is called Ada, and she starts work at dawn." for number in range(9)]
    for width in (60, 72, 100):
        assert split_statements(textwrap.fill(" ".join(sentences), width)) == [*map(Statement, sentences)]


def test_statements_lose_nothing_and_are_bounded():
    rng, pieces = (
        random.Random(0),
        ["It", "Dr.", "word", "4.5", ". ", "? ", "\n", "\n\n", " ", "。", "港", "- ", "x" * 400],
    )
    for _ in range(300):
        text = "".join(rng.choices(pieces, k=rng.randrange(40)))
        statements = split_statements(text)
        assert "".join("".join(one.heading + one.text for one in statements).split()) == "".join(text.split())
        assert all(0 < len(statement.text) <= 280 for statement in statements)


@pytest.mark.parametrize(
    ("text", "error", "words"),
    [
        (" \n", BadFileError, "no text"),
        ("The gate code is 7352.", BadFileError, "only one sentence"),
        ("A word. " * 40_000, TooLargeError, "at most 300,000"),
    ],
    ids=["empty", "short", "long"],
)
def test_a_document_that_cannot_be_learnt_is_refused(text, error, words):
    with pytest.raises(error, match=words):
        read(text)


@pytest.mark.parametrize(
    ("key", "reply", "is_right"),
    [
        ("Mondays", "On monday.", True),
        ("14", "It lifts 140 tonnes", False),
        ("2,140", "2,140 m", True),
        ("港", "在港口", True),
    ],
)
def test_a_key_counts_only_as_a_whole_word(key, reply, is_right):
    assert Question("?", "", [key]).is_answered_by(reply) == is_right


def test_a_real_model_asks_fair_questions_that_are_not_trained_on(shared):
    link_starter(shared.settings.model_dirs[0])
    document, task = read("The lighthouse keeper is Ottoline Quenby. The code for the gate is 7352."), Task("Asking")
    with shared.models.borrow(STARTER, task) as model:
        asker = Asker(model, shared.prompter, task)
        quiz = make_quiz(asker, document, 2, 0)
        whole, opening, nothing = with_baselines(asker, quiz.judged, document.text, 3)
    assert {key for question in quiz.judged for key in question.keys} == {"Ottoline", "Quenby", "7352"}
    asked = {example.turns[0].content for example in quiz.trained}
    assert asked.isdisjoint(question.text for question in quiz.judged)
    assert all(example.turns[1].content in document.text for example in quiz.trained)
    assert (whole.right, opening.right, nothing.right) == ([True, True], [False, False], [False, False])
    assert (whole.tokens, opening.tokens) == (len(AutoTokenizer.from_pretrained(STARTER).encode(document.text)), 3)


@pytest.mark.parametrize(("kind", "tokens"), [("deep", [16, 16, 0]), ("lora", [0, 0])])
def test_a_run_ends_by_asking_what_it_held_out(shared, monkeypatch, kind, tokens):
    """The tiny model can write no question, so it is given one."""
    document = read("The value is None for a list. The value is None for a class.")
    question = Question("What is the value of the list?", document.statements[0].text, ["None"])
    monkeypatch.setattr(questions, "fair_questions", lambda *_: [question])
    options = {"kind": kind, "steps": 60, "rehearsal": 0, "device": "cpu", "threads": 1}
    options |= {"vectors": 16, "steps": 300} if kind == "deep" else {"learning_rate": 0.01}
    with pytest.raises(LoadstoneError, match="not from both"):
        shared.training.start("notes", "llama-fp16", document, "Be brief.", options)
    run, task = ended(shared.training.start("notes", "llama-fp16", document, "", options))
    stored = shared.training.runs.get(run.id)
    own, _, *others = stored.recall.contexts
    assert (task.state, stored.state, stored.best[0]) == ("done", "done", options["steps"])
    assert [context.tokens for context in (own, *others)] == tokens
    assert stored.outcome.startswith("It answers 1 of 1 held-out question")
    assert others[-1].right == [False]
    assert own.replies[0].startswith("The value is None")
