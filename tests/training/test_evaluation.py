"""The table that compares soft prompts and LoRAs, against transformers and PEFT."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from loadstone.errors import LoadstoneError
from loadstone.message import Message
from loadstone.tasks import Task
from loadstone.training.document.recall import ContextResult, Question, Recall
from loadstone.training.examples import Dataset, Example
from loadstone.training.overlap import Seen
from loadstone.training.runs import Run
from loadstone.training.scoreboard import paired_change
from tests.support.adapters import with_lora, with_prefix
from tests.support.data import TINY_LLAMA
from tests.support.soft_prompts import write_kobold
from tests.support.training import EXAMPLES

INSTRUCTION = "The class statement is used to create a new object."


def chat(*texts):
    return Example("", tuple(Message(("user", "assistant")[at % 2], text) for at, text in enumerate(texts)))


def reference_loss(adapter, examples, system=()):
    """Of each token of the replies, with the token that ends them."""
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(TINY_LLAMA, dtype="float32"),
        AutoTokenizer.from_pretrained(TINY_LLAMA),
    )
    model, losses = PeftModel.from_pretrained(model, adapter) if adapter else model, []
    for example in examples:
        question, reply = example.stored()["turns"]
        prompt = tokenizer.apply_chat_template([*system, question], add_generation_prompt=True, tokenize=False)
        start = len(tokenizer.encode(prompt, add_special_tokens=False))
        ids = torch.tensor(
            [tokenizer.encode(prompt + reply["content"] + tokenizer.eos_token, add_special_tokens=False)]
        )
        with torch.no_grad():
            logits = model.eval()(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[
                0, start - ids.shape[1] - 1 : -1
            ]
        losses += torch.nn.functional.cross_entropy(logits, ids[0, start:], reduction="none").tolist()
    return np.mean(losses)


def evaluate(shared, names, examples, system_prompt=""):
    data = examples and Dataset("a.jsonl", "", tuple(examples))
    return shared.evaluator.evaluate(names, "llama-fp16", data, system_prompt, Task("Evaluating"))


@pytest.mark.parametrize("loader", ["llama.cpp", "fp32"])
def test_every_kind_has_pefts_loss_whatever_lora_the_chat_has(shared, loader):
    prompts, loras, examples = shared.settings.softprompt_dir, shared.settings.lora_dir, EXAMPLES[:3]
    with_prefix(AutoModelForCausalLM.from_pretrained(TINY_LLAMA, dtype="float32"), prompts / "deep")
    with_lora(TINY_LLAMA, loras / "peft")
    with_lora(TINY_LLAMA, loras / "other", target_modules=["o_proj", "down_proj"], lora_alpha=64)
    chats = shared.models.load("llama-fp16", loader, {"lora": "other", "lora_scale": 0.5})
    board = evaluate(
        shared,
        ["lora:peft", "*"] if loader == "fp32" else ["other", "lora:peft", "peft", "deep"],
        examples,
        INSTRUCTION,
    )
    wanted = {
        "Nothing": ("baseline", 0, reference_loss(None, examples)),
        "deep": ("deep", 24, reference_loss(prompts / "deep", examples)),
        "peft": ("shallow", 16, reference_loss(prompts / "peft", examples)),
        "lora:peft": ("lora", 0, reference_loss(loras / "peft", examples)),
        "other": ("lora", 0, reference_loss(loras / "other", examples)),
        "System prompt": (
            "baseline",
            len(AutoTokenizer.from_pretrained(TINY_LLAMA).encode(INSTRUCTION, add_special_tokens=False)),
            reference_loss(None, examples, [{"role": "system", "content": INSTRUCTION}]),
        ),
    }
    found = {row.name: (row.kind, row.context_tokens, pytest.approx(row.loss, abs=0.005)) for row in board.rows}
    assert {name: found[name] for name in wanted} == wanted
    assert np.diff(sorted(loss for *_, loss in wanted.values())).min() > 0.01  # so no row could pass for another
    assert (shared.models.current, chats.load_plan.adapter.name) == (chats, "other")


def stored(shared, name, trained, held_out, **options):
    """A run and its soft prompt, as a training leaves them."""
    run = Run(name, "llama-fp16", {"steps": 1, "vectors": 2, **options}, "a.jsonl", "examples", saved_as=name)
    for part, examples in (("trained", trained), ("held-out", held_out), ("answered", held_out)):
        shared.training.runs.save_examples(run, part, examples)
    shared.training.runs.save(run, {"best": np.zeros(1, np.float32)})
    shared.soft_prompts.add(replace(shared.soft_prompts.get("peft"), name=name, provenance={"run": run.id}))
    return run


def test_what_any_run_or_its_forebear_trained_on_is_left_out_for_all(shared):
    shared.models.load("llama-fp16")
    first = stored(shared, "first", EXAMPLES[:4], EXAMPLES[4:6])
    stored(shared, "second", EXAMPLES[5:6], EXAMPLES[3:5] + EXAMPLES[6:7], start_from="first")
    board = evaluate(shared, ["first", "second"], None)
    assert board.data == "2 examples held out in training"
    assert board.rows[0].loss == pytest.approx(reference_loss(None, [EXAMPLES[4], EXAMPLES[6]]), abs=0.01)
    assert "2 of the 4 examples, which first, second trained on" in board.notes[0]

    shared.soft_prompts.rename("first", "renamed")
    board = evaluate(shared, ["second"], EXAMPLES, "word " * 3000)
    assert (board.data, board.rows[2].may_have_seen_data) == ("3 examples of a.jsonl", False)
    assert (board.rows[1].loss, "the context holds 2,048" in board.rows[1].problem) == (None, True)
    with pytest.raises(LoadstoneError, match="Every example is one that second trained on"):
        evaluate(shared, ["second"], EXAMPLES[:2])
    shared.training.forget(first.id)
    assert evaluate(shared, ["second"], EXAMPLES).rows[1].may_have_seen_data

    board = evaluate(shared, ["peft"], [Example("", text=INSTRUCTION), Example("line 9", text="word " * 3000)], "It is")
    assert (board.data, "line 9" in board.notes[0]) == ("1 passage of a.jsonl", True)
    assert (board.rows[1].change != 0, board.rows[1].standard_error) == (True, None)

    write_kobold(shared.settings.softprompt_dir / "narrow.zip", [[1.0] * 64])
    for names, examples, words in [
        (["peft"], None, "nothing is held out"),
        (["narrow"], EXAMPLES, "64 wide"),
        (["x*"], EXAMPLES, "no soft prompt or LoRA named 'x"),
        ([], EXAMPLES, "Choose one"),
        (["peft"], EXAMPLES * 251, "takes 2,000"),
    ]:
        with pytest.raises(LoadstoneError, match=words):
            evaluate(shared, names, examples)


def test_runs_of_a_document_show_their_right_answers_and_are_not_scored_on_its_text(shared):
    shared.models.load("llama-fp16")
    for name, count in (("few", 0), ("many", 1)):
        run = stored(shared, name, EXAMPLES[2:], EXAMPLES[:2])
        rights = ([True] * count + [False] * (2 - count), [True, True], [False, True], [False, False])
        contexts = [ContextResult("", 0, 0, ["", ""], right) for right in rights]
        run.method, run.system_prompt, run.source = "document", INSTRUCTION * 3, "a.txt"
        run.recall = Recall([Question("?", "", [])] * 2, contexts)
        shared.training.runs.save(run, {"best": np.zeros(1, np.float32)})
    board = evaluate(shared, ["few", "many"], None)
    found = {row.name: board.cells(row)[-1] for row in board.rows}
    assert found == {"Nothing": "0 of 2", "The whole of a.txt": "2 of 2", "few": "0 of 2", "many": "1 of 2"}
    with pytest.raises(LoadstoneError, match="Every example is one that few trained on"):
        evaluate(shared, ["few"], [Example("", text=INSTRUCTION * 2)])


def test_an_example_is_known_again_in_another_form():
    text = " ".join(f"The number after {number} is {number + 1}." for number in range(30))
    seen = Seen([chat("What is 2+2?", "4", "And 3+3?", "6"), Example("", text=text[:400]), Example("", text="Short.")])
    same = [
        chat("what is  2+2", "4"),
        chat("Hi", "Hello", "And 3+3?", "6"),
        chat("What is 2+2?", "Four", "And 3+3?", "Six"),
    ]
    same += [Example("", text=text[300:].upper().replace(". ", ".\n")), Example("", text="short")]
    others = [
        chat("What is 2*2?", "4"),
        chat("Hi", "Hello"),
        Example("", text=text[400:]),
        Example("", text="The number"),
    ]
    assert [example in seen for example in same + others] == [True] * 5 + [False] * 4


@given(st.lists(st.floats(-9, 9), min_size=2, max_size=20), st.integers(1, 50))
def test_with_examples_of_one_length_the_error_is_that_of_a_mean(changes, length):
    found = paired_change(
        [(3 + change) * length for change in changes], [3 * length] * len(changes), [length] * len(changes)
    )
    assert found == pytest.approx((np.mean(changes), np.std(changes, ddof=1) / len(changes) ** 0.5), abs=1e-9)
