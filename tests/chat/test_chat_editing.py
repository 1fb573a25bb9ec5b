"""Changing a chat: edits, versions, branches, deletions, reasoning and comparisons."""

import math
import threading
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from loadstone.chat.characters import Character
from loadstone.chat.notebook.store import Notebooks, Page
from loadstone.chat.store.chats import ChatStore
from loadstone.chat.store.records import Attachment, ChatSettings
from loadstone.chat.variants import Variant
from loadstone.errors import LoadstoneError
from loadstone.generation.parser import Parts, split_reasoning
from loadstone.settings import Limits
from loadstone.shared import SharedState
from tests.support.chats import TURNS, answer, prompt_of, texts, with_template
from tests.support.client import wait_until
from tests.support.data import outside, read_json
from tests.support.models import GREETING


@pytest.fixture
def plain(shared):
    with_template(shared.settings.model_dirs[0] / "plain", ["One", " two", " three"])
    shared.models.load("plain")
    return shared


def exchange(shared, *questions, chat_id=None):
    for question in questions:
        answer(shared, chat_id := shared.chats.send(chat_id, question, {}))
    return chat_id


def test_an_edit_keeps_what_follows_and_sending_again_starts_a_branch(plain):
    chats, chat_id = plain.chats, exchange(plain, "a", "b")
    first, reply, *_ = chats.store.thread(chat_id)
    chats.edit(chat_id, reply.id, "Mine")
    assert prompt_of(plain, chats.send(chat_id, "c", {})) == (
        "[user]a\n[assistant]Mine\n[user]b\n[assistant]One two three\n[user]c\n[assistant]"
    )
    chats.resend(chat_id, {}, first.id, "z")
    assert prompt_of(plain, chat_id) == "[user]z\n[assistant]"
    chats.show_version(chat_id, first.id)
    assert texts(chats.store, chat_id) == ["a", "Mine", "b", "One two three", "c", "One two three"]
    assert chats.store.message(reply.id).content == "One two three"
    with pytest.raises(LoadstoneError, match="cannot be empty"):
        chats.edit(chat_id, first.id, " ")


def test_continuing_and_beginning_a_reply(plain):
    chat_id = plain.chats.send(None, "a", {"max_tokens": 1})
    assert answer(plain, chat_id).content == "One"
    plain.chats.carry_on(chat_id, {"max_tokens": None})
    assert (prompt_of(plain, chat_id), answer(plain, chat_id).content) == ("[user]a\n[assistant]One", "One two three")
    plain.chats.regenerate(chat_id, {"reply_start": "Count: two"})
    assert answer(plain, chat_id).content == "Count: two three"


def test_a_branch_is_a_chat_of_its_own(plain):
    store, chat_id = plain.chats.store, exchange(plain, "a", "b")
    branch = exchange(plain, "c", chat_id=store.branch(chat_id, store.thread(chat_id)[1].id))
    store.delete(chat_id)
    assert (store.find(branch).title, texts(store, branch)[::2]) == ("a (branch)", ["a", "c"])
    assert store.trace(store.thread(branch)[1].id).prompt == "[user]a\n[assistant]"


def test_an_attachment_goes_before_the_message_in_every_later_turn(plain):
    chat_id = plain.chats.send(None, "Sum it up", {}, [Attachment("a.txt", "Cats purr.", 9)])
    answer(plain, chat_id)
    prompt = prompt_of(plain, plain.chats.send(chat_id, "More", {}))
    assert prompt.startswith("[user]<file name='a.txt'>\nCats purr.\n</file>\n\nSum it up\n")


def test_an_edit_can_take_a_file_out_but_not_leave_the_message_empty(plain):
    chats = plain.chats
    chat_id = chats.send(None, "", {}, [Attachment("a.txt", "Cats"), Attachment("b.txt", "Dogs")])
    asked = answer(plain, chat_id).parent_id
    with pytest.raises(LoadstoneError, match="cannot be empty"):
        chats.edit(chat_id, asked, "", removed=[0, 1])
    chats.resend(chat_id, {}, asked, "", removed=[0])
    assert prompt_of(plain, chat_id) == "[user]<file name='b.txt'>\nDogs\n</file>\n[assistant]"


def test_a_chat_goes_on_without_its_deleted_character_and_with_them_once_they_are_back(plain):
    key = plain.characters.save(Character("Ada", "A pilot.", ["Hello."]))
    chat_id = plain.chats.greet(key, {})
    removal = plain.characters.remove(key)
    assert prompt_of(plain, plain.chats.send(chat_id, "a", {})) == "[assistant]Hello.\n[user]a\n[assistant]"
    plain.characters.restore(removal)
    assert "A pilot." in prompt_of(plain, plain.chats.send(chat_id, "b", {}))


@given(st.lists(st.tuples(st.sampled_from(["add", "version", "edit", "delete"]), st.integers(0, 99)), max_size=25))
def test_undoing_a_deletion_gives_back_the_same_tree(steps):
    with closing(ChatStore(":memory:")) as store, store.tree(store.create("t", ChatSettings()).id) as tree:

        def shape():
            return tree.db.execute("SELECT id, parent_id, deleted FROM messages").fetchall()

        for step, number in steps:
            path = tree.path(tree.head)
            target = path[number % len(path)] if path else None
            if step == "add" or target is None:
                tree.move_head(tree.add(tree.head, "user", "added"))
            elif step == "version":
                tree.move_head(tree.add(target.parent_id, "user", "version"))
            elif step == "edit":
                tree.rewrite(target, "edited", {})
                assert len(tree.path(tree.head)) == len(path)
            else:
                before = shape()
                tree.delete(target)
                assert target.id not in [message.id for message in tree.path(tree.head)]
                tree.restore(target.id)
                assert (shape(), tree.height(target.id) is not None) == (before, True)


def test_the_recorded_seed_and_sampling_give_the_reply_again_and_its_probabilities_are_the_models(shared, zoo):
    shared.models.load("llama-fp16", "fp32")
    chat_id = shared.chats.send(None, "Hi", {"sampling": {"temperature": 1.5, "top_k": 50}, "max_tokens": 12})
    first = answer(shared, chat_id)
    facts, trace = first.details, shared.chats.store.trace(first.id)
    assert (facts["model"], facts["loader"], facts["sampling"]["top_k"]) == ("llama-fp16", "fp32", 50)
    shared.chats.regenerate(chat_id, {"seed": facts["seed"]})
    assert answer(shared, chat_id).content == first.content

    tokens = AutoTokenizer.from_pretrained(zoo / "llama-fp16").encode(trace.prompt, add_special_tokens=False)
    logits = AutoModelForCausalLM.from_pretrained(zoo / "llama-fp16", dtype=torch.float32)(
        torch.tensor([tokens])
    ).logits
    assert len(tokens) == facts["prompt_tokens"]
    best = logits[0, -1].softmax(-1).topk(5).values.tolist()
    assert [math.exp(logprob) for _, logprob in trace.tokens[0][1:]] == pytest.approx(best, abs=2e-3)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("<think>\nHm.\n</think>\n\nYes.", Parts("Hm.", "Yes.")),
        ("\n<think>Hm", Parts("Hm", "", is_open=True)),
        ("Write <think> first.", Parts(None, "Write <think> first.")),
    ],
)
def test_reasoning_is_a_block_at_the_start(text, parts):
    assert split_reasoning(text) == parts


@pytest.mark.parametrize("template", ["ours", "DeepSeek's"])
def test_a_template_that_opens_the_block_makes_reasoning_of_the_first_token(shared, template):
    name = "templates/deepseek-ai-DeepSeek-R1-Distill-Qwen-32B.json"
    template = TURNS + "<think>\n" if template == "ours" else read_json(outside(name))["chat_template"]
    with_template(shared.settings.model_dirs[0] / "thinker", ["Hm", " well", "</think>", "Yes"], template)
    shared.models.load("thinker")
    chat_id = shared.chats.send(None, "a", {"max_tokens": 1})
    assert split_reasoning(answer(shared, chat_id).content) == Parts("Hm", "", is_open=True)
    shared.chats.carry_on(chat_id, {"max_tokens": None})
    assert prompt_of(shared, chat_id).count("<think>") == 1
    assert split_reasoning(answer(shared, chat_id).content) == Parts("Hm well", "Yes")
    assert "Hm" not in prompt_of(shared, shared.chats.send(chat_id, "b", {}))


def sides(shared, chat_id):
    return [shared.chats.store.message(one) for one in answer(shared, chat_id).versions]


def test_a_comparison_runs_in_turn_when_only_one_model_fits(app_settings):
    with closing(SharedState(replace(app_settings, limits=Limits(loaded_models=1)))) as shared:
        with_template(app_settings.model_dirs[0] / "plain", ["One"])
        shared.presets.keep("Cold", {"temperature": 0})
        shared.models.load("greeter")
        choices = [Variant("plain", soft_prompt="kobold-fp32", preset="cold"), Variant(loader="fp32"), Variant()]
        chat_id = shared.chats.send(None, "Hi", {}, variants=choices)
        replies = sides(shared, chat_id)
        assert [(one.content, one.details["loader"], one.details["soft_prompt"]) for one in replies] == [
            ("One", "auto", "kobold-fp32"), (GREETING, "fp32", ""), (GREETING, "auto", ""),
        ]  # fmt: skip
        assert [one.details["sampling"]["temperature"] for one in replies] == [0, 0.7, 0.7]
        assert (len(shared.models.residents), shared.models.remembered.choice("greeter")[0]) == (1, "auto")
        with pytest.raises(LoadstoneError, match="Choose the reply"):
            shared.chats.send(chat_id, "And?", {})

        shared.chats.choose(chat_id, replies[0].id)
        facts = answer(shared, shared.chats.send(chat_id, "And?", {})).details
        assert (facts["model"], facts["soft_prompt"], facts["sampling"]["temperature"]) == ("plain", "kobold-fp32", 0)
        assert texts(shared.chats.store, chat_id) == ["Hi", "One", "And?", "One"]


def test_a_comparison_is_refused_whole_and_stopped_whole(shared):
    shared.models.load("endless")
    for choices, words in [
        ([Variant()], "from 2 to"),
        ([Variant(), Variant("endless", "auto")], "the same"),
        ([Variant(), Variant("llama.gguf", "fp16")], "does not open GGUF"),
        ([Variant(), Variant(preset="gone")], "no preset named"),
    ]:
        with pytest.raises(LoadstoneError, match=words):
            shared.chats.send(None, "Hi", {}, variants=choices)
    assert shared.chats.store.recent(1) == []
    chat_id = shared.chats.send(None, "Hi", {}, variants=[Variant(), Variant("greeter")])
    wait_until(lambda: shared.chats.reply_in(chat_id).text)
    shared.chats.stop(chat_id)
    assert [one.status for one in sides(shared, chat_id)] == ["stopped", "stopped"]
    assert [model.name for model in shared.models.residents] == ["endless"]


def test_a_comparison_changes_the_model_and_loader_only_once_a_reply_is_chosen(shared):
    shared.models.load("greeter")
    chat_id = shared.chats.send(None, "Hi", {}, variants=[Variant(loader="fp32"), Variant("endless")])
    first, last = shared.chats.store.thread(chat_id)[-1].versions
    wait_until(lambda: shared.chats.reply_in(chat_id, last).text, 90)

    def answered_by(chat_id):
        facts = answer(shared, shared.chats.send(chat_id, "Hi", {"max_tokens": 1})).details
        return facts["model"], facts["loader"]

    shared.chats.stop(chat_id)
    assert answered_by(None) == ("greeter", "auto")
    shared.chats.choose(chat_id, first)
    assert answered_by(chat_id) == ("greeter", "fp32")
    with pytest.raises(LoadstoneError, match="comparison has ended"):
        shared.chats.choose(chat_id, last)


def test_stop_cancels_a_comparisons_load(shared, monkeypatch):
    shared.models.load("greeter")
    plan, planning, stopped = shared.models.planner.plan, threading.Event(), threading.Event()

    def plan_after_stop(*arguments):
        planning.set()
        stopped.wait(60)
        return plan(*arguments)

    monkeypatch.setattr(shared.models.planner, "plan", plan_after_stop)
    chat_id = shared.chats.send(None, "Hi", {}, variants=[Variant("endless"), Variant()])
    assert planning.wait(60)
    shared.chats.stop(chat_id)
    stopped.set()
    assert [one.status for one in sides(shared, chat_id)] == ["stopped", "stopped"]
    assert (shared.models.task.state, [model.name for model in shared.models.residents]) == ("cancelled", ["greeter"])


def test_what_one_tab_writes_over_in_the_notebook_can_be_undone(tmp_path):
    with closing(ChatStore(tmp_path / "chats.db")) as store:
        notebook = Notebooks(store.database)
        for text, writer in [("A", "one"), ("AB", "one"), ("other", "two")]:
            notebook.save(text, writer)
        notebook.undo()
        assert notebook.page() == Page("AB", can_undo=True, can_redo=True)
        notebook.save("ABC", "one")
        notebook.undo()
        assert notebook.page().text == "AB"


def test_the_notebook_keeps_a_text_that_is_longer_than_the_context(shared):
    shared.models.load("greeter", None, {"context_length": 64})
    writing = shared.free_text
    writing.notebooks.save(text := "word " * 200, "me")
    writing.start(ChatSettings(max_tokens=10))
    writing.task.ended.wait(30)
    assert writing.notebooks.page().text == text + GREETING
    assert "did not see its first" in writing.notes[0]
