"""Reading training data, and spelling it as tokens."""

import codecs
import csv
import io
import json
import random
from contextlib import closing, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from loadstone.chat.store.records import ChatSettings
from loadstone.engine.tokenizers.huggingface import HuggingFaceTokenizer, TokenizerFiles
from loadstone.errors import BadFileError, LoadstoneError
from loadstone.generation.sandbox import TemplateSandbox
from loadstone.install.llama_source import source_dir
from loadstone.lab.corpus import Corpus
from loadstone.message import Message
from loadstone.settings import Limits
from loadstone.training.data_files import read_dataset
from loadstone.training.examples import Example, split
from loadstone.training.packing import SHARED, groups, pack
from loadstone.training.samples import SampleEncoder
from loadstone.training.saved_chats import read_chats
from scripts.harness import add_exchange
from tests.support.data import DATA, TINY_LLAMA, copy_model, edit_json

INPUTS = DATA / "inputs"
PAIRS = [("Où?\n\nHere", 'Say "a, b"'), ("Two", "2")]


def lines(records):
    return "\n".join(map(json.dumps, records))


def table(header, delimiter):
    written = io.StringIO()
    csv.writer(written, delimiter=delimiter, lineterminator="\n").writerows([header, PAIRS[0], ("", ""), PAIRS[1]])
    return written.getvalue()


def messages(pair, role="role", content="content", names=("user", "assistant")):
    return [{role: name, content: text} for name, text in zip(names, pair, strict=True)]


ALPACA = [
    {"instruction": "Où?", "input": "Here", "output": PAIRS[0][1]},
    {"instruction": "Two", "input": "", "output": 2},
]
FILES = {
    "messages.jsonl": lines({"messages": messages(pair)} for pair in PAIRS),
    "lists.json": json.dumps([messages(pair) for pair in PAIRS]),
    "pairs.txt": lines({"Prompt": prompt, "Completion": reply} for prompt, reply in PAIRS) + "\n\n",
    "alpaca.json": json.dumps(ALPACA, indent=1),
    "wrapped.json": json.dumps({"version": 1, "data": ALPACA}),
    "sharegpt.JSON": json.dumps([{"conversations": messages(p, "from", "value", ("human", "gpt"))} for p in PAIRS]),
    "commas.csv": table(("prompt", "response"), ","),
    "excel.CSV": "sep=;\n" + table((" Question", "ANSWER "), ";"),
    "tabs.tsv": "\n" + table(("input", "output"), "\t"),
    "titled.csv": 'Questions\n"Tea, gold and more, 2nd "edition";;\n;\n' + table(("Questions", "Answers:"), ";"),
    "unicode text.txt": "Report\t\n" + table(("Q", "A"), "\t"),
    "joined.csv": table(("prompt", "response"), ",").replace("\n,\n", "\nprompt,response\n") + "\x1a",
    "copied.jsonl": f"```json\n{lines(ALPACA)}\n```\n",
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("saved", ["clean", "BOM and CRLF", "UTF-16"])
def test_every_format_however_it_was_saved(name, saved):
    text = FILES[name]
    data = {
        "clean": text.encode(),
        "BOM and CRLF": codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        "UTF-16": text.encode("utf-16"),
    }[saved]
    found = read_dataset(name, data)
    assert [example.turns for example in found.examples] == [
        (Message("user", q), Message("assistant", a)) for q, a in PAIRS
    ]


@pytest.mark.parametrize(
    ("name", "pair", "count", "note"),
    [
        ("windows-1252.csv", ("Café?", "Oui"), 2, "was read as cp125"),
        ("title-rows.csv", ("What is tea?", "A hot drink, matey"), 3, "a title above the header: line 1."),
        ("tabs.txt", ("What is tea?", "A hot drink"), 2, ""),
    ],
)
def test_a_spreadsheets_files_serve_training_and_the_lab(name, pair, count, note):
    corpus = Corpus.of_files([(name, (INPUTS / name).read_bytes())], Limits())
    found = read_dataset(name, (INPUTS / name).read_bytes())
    assert corpus.documents == tuple(example.turns for example in found.examples)
    assert (tuple(turn.content for turn in found.examples[0].turns), len(found.examples)) == (pair, count)
    assert note in " ".join(found.notes)


def test_any_table_that_pythons_csv_module_writes_is_read_back():
    chance, parts = random.Random(0), ["word", "é", ",", ";", "\t", "|", '"', "\n", " ", "question", "answer"]
    for _ in range(200):
        pairs = [tuple(f"a{''.join(chance.choices(parts, k=4))}z" for _ in "qa") for _ in range(chance.randint(1, 4))]
        above = chance.choices([[], ["", ""], ["A title, or; two"], ["Exported", "today"]], k=chance.randint(0, 3))
        quoting, written = chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), io.StringIO()
        writer = csv.writer(written, delimiter=chance.choice(",;\t|"), quoting=quoting)
        writer.writerows([*above, ("", "Question", "Answer"), *((at, *pair) for at, pair in enumerate(pairs))])
        found = read_dataset("a.csv", written.getvalue().encode())
        assert [tuple(turn.content for turn in example.turns) for example in found.examples] == pairs


def test_numbers_in_json_stay_as_they_were_written():
    found = read_dataset("a.jsonl", b'{"prompt": "price", "response": 1.50}\n{"prompt": "gap", "response": NaN}')
    assert [example.turns[-1].content for example in found.examples] == ["1.50"]


GOOD = '{"prompt": "a", "response": "b"}'


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.jsonl", " \n", "a.jsonl has no examples"),
        ("a.txt", "", "a.txt has no examples"),
        ("a.csv", "prompt,response\n", "a.csv has no examples"),
        ("a.jsonl", f"{GOOD}\n\n{GOOD[:-1]}\n{GOOD}", "Line 3 of a.jsonl is not valid JSON"),
        ("a.jsonl", f"{GOOD}\n{GOOD[:-1]}\n", "Line 2 of a.jsonl is not valid JSON"),
        ("a.jsonl", f"{GOOD}\noops\n", "Line 2 of a.jsonl is not valid JSON"),
        ("a.json", f'[\n{GOOD},\n{{"prompt": a}}\n]', "Line 3 of a.json is not valid JSON"),
        ("a.json", f'[\n{GOOD},\n{{"prompt": "a"}}\n]', "Line 3 of a.json has `prompt`, but no `response`"),
        ("a.jsonl", f"{GOOD}\n7", "Line 2 of a.jsonl must hold objects"),
        ("a.jsonl", f'{GOOD}\n{{"text": "a"}}', "Line 2 of a.jsonl mixes"),
        ("a.jsonl", '{"messages": [{"role": "tool", "content": "a"}]}', "Line 1 .* from 'tool'"),
        ("a.jsonl", '{"prompt": "\\ud800", "response": "b"}', "Line 1 .* surrogate"),
        ("a.json", "[" * 10**5, "Line 1 .* too deep"),
        ("a.csv", 'prompt,response\n"a\nb",c\nd,e,f', "Line 4 of a.csv has 3 cells"),
        ("a.csv", 'prompt,response\na,"b\nc,d', "Line 2 of a.csv is not valid CSV"),
        ("a.csv", "x,y\na,b", "a.csv has no header row .* line 1 holds 'x', 'y'"),
        ("a.csv", "What is tea?;A drink\nWhat is this?;text", "a.csv has no header row .* 'What is tea.', 'A drink'"),
        ("a.csv", (INPUTS / "repeated-column.csv").read_text(), "a.csv has more than one column named `answer`"),
        ("a.csv", "Prompt,response,prompt \na,b,c", "more than one column named `prompt`"),
        ("a.jsonl", f'{GOOD}\n{GOOD[:-1]}, "Response": "c"}}', "Line 2 .* more than one field named `response`"),
        ("a.csv", "Title\n\nprompt,response\na,b,c", "Line 4 of a.csv has 3 cells"),
        ("a.docx", "PK\x03\x04", "not a text file"),
    ],
    ids=lambda value: value[:40],
)
def test_a_fault_names_its_line(name, text, words):
    with pytest.raises(BadFileError, match=words):
        read_dataset(name, text.encode())


def test_what_is_not_used_is_named():
    found = read_dataset("a.csv", b"prompt,response,score\na,b,1\nc,,2\n,d,3")
    assert found.notes == (
        "These fields are not used: score.",
        "Left out, for an empty question, reply or text: line 3, line 4.",
    )


@given(st.sampled_from(sorted(FILES)), st.integers(0, 10**4), st.text('[]{}",:\n\\a0', max_size=3), st.integers(0, 3))
def test_damaged_data_is_explained_or_has_only_whole_examples(name, at, junk, removed):
    at %= len(FILES[name])
    with suppress(BadFileError):
        found = read_dataset(name, (FILES[name][:at] + junk + FILES[name][at + removed :]).encode())
        assert all(example.text or example.turns[-1].role == "assistant" for example in found.examples)


@given(st.lists(st.sampled_from(["word", "x" * 300, " ", ". ", "\n", "\n\n", "語。" * 40]), min_size=1, max_size=80))
def test_passages_lose_no_text(parts):
    text = "Start " + "".join(parts)
    passages = [example.text for example in read_dataset("a.txt", text.encode()).examples]
    assert "".join("".join(passages).split()) == "".join(text.split())
    assert max(map(len, passages)) <= 500


@given(st.lists(st.sampled_from("abcdefgh"), min_size=2).filter(lambda texts: len(set(texts)) > 1), st.integers(0, 9))
def test_nothing_held_out_is_trained_on(texts, seed):
    trained, held_out = (
        {e.text for e in part} for part in split([Example(str(i), text=t) for i, t in enumerate(texts)], None, seed)
    )
    assert (bool(trained and held_out), trained & held_out, trained | held_out) == (True, set(), set(texts))


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=5),
    st.integers(0, 3),
    st.integers(0, 20),
)
def test_each_place_of_a_pack_sees_its_own_sequence_alone(sequences, rows, most):
    found = groups(sequences, rows, most)
    assert [index for group in found for index in group] == list(range(len(sequences)))
    for group in found:
        laid = pack([sequences[index] for index in group], rows)
        assert len(laid.owners) <= most or len(group) == 1
        inputs = ["row"] * rows + laid.tokens
        for index, places in zip(group, laid.places, strict=True):
            for count, place in enumerate(places, 1):
                seen = [at for at in range(place + 1) if laid.owners[at] in (SHARED, laid.owners[place])]
                assert [inputs[at] for at in seen] == ["row"] * rows + sequences[index][:count]
                assert [laid.positions[at] for at in seen] == list(range(rows + count))


TURNS = tuple(
    Message(*turn)
    for turn in (("system", "Be so"), ("user", "One"), ("assistant", "Yes"), ("user", "Two"), ("assistant", "No"))
)
FORGETFUL = (
    "{% for m in messages[-1:] %}{{ m.content }}{{ '<|im_end|>' if m.role == 'assistant' else '\n' }}{% endfor %}"
)


@pytest.fixture
def spell(tmp_path):
    def spell_(example, longest=99, **config):
        folder = copy_model(tmp_path / "model")
        edit_json(folder / "tokenizer_config.json", **config)
        vocabulary, tokenizer = (
            HuggingFaceTokenizer(TokenizerFiles(folder, folder / "tokenizer.json")),
            AutoTokenizer.from_pretrained(folder),
        )
        with closing(TemplateSandbox(Limits())) as sandbox:
            samples, notes = SampleEncoder(sandbox, vocabulary.facts, vocabulary.encode).samples([example], longest)
        return samples, [tokenizer.decode([s.tokens[at] for at in s.scored]) for s in samples], notes

    return spell_


def test_the_loss_is_on_the_replies_alone(spell):
    (sample,), learnt, notes = spell(Example("line 1", TURNS))
    assert (learnt, notes) == (["Yes<|im_end|>No<|im_end|>"], [])
    messages = [{"role": turn.role, "content": turn.content} for turn in TURNS]
    whole = AutoTokenizer.from_pretrained(TINY_LLAMA).apply_chat_template(messages)["input_ids"]
    assert list(sample.tokens) == whole[:-1]  # all but the line break after the last reply


@pytest.mark.parametrize(
    ("template", "learnt"), [(FORGETFUL, ["Yes<|im_end|>", "No<|im_end|>"]), (None, [" Yes\nUser: No\nUser:"])]
)
def test_a_template_that_rewrites_earlier_turns_and_no_template(spell, template, learnt):
    assert spell(Example("line 1", TURNS[1:]), chat_template=template)[1] == learnt


@pytest.mark.parametrize(
    ("template", "learnt"),
    [
        ("openai-gpt-oss-120b", "<|channel|>final<|message|>Yes"),
        ("Qwen3.5-4B", "\n</think>\n\nYes"),  # its prompt has opened the reasoning
        ("Qwen-Qwen3-0.6B", "Yes"),
    ],
)
def test_a_reply_is_learnt_in_the_models_own_dialect(spell, template, learnt):
    source = (source_dir() / "models" / "templates" / f"{template}.jinja").read_text()
    assert spell(Example("line 1", TURNS[1:3]), 999, chat_template=source)[1] == [f"{learnt}<|im_end|>"]


def test_a_reply_keeps_its_indent_and_one_of_no_weight_is_not_learnt(spell):
    found = read_dataset("a.jsonl", (INPUTS / "indent-and-weight.jsonl").read_bytes())
    assert [example.turns[-1].content for example in found.examples] == ["    x = 1\n    y = 2", "true", "1.50", "good"]
    corrected = Example.from_stored(json.loads(json.dumps(found.examples[-1].stored())))
    (sample,), learnt, _ = spell(corrected)
    assert learnt == ["good<|im_end|>"]
    assert "BAD" in AutoTokenizer.from_pretrained(TINY_LLAMA).decode(sample.tokens)


def test_weights_in_their_other_spellings():
    def chat(*extras):
        pairs = ([{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"} | extra] for extra in extras)
        return {"conversations": [message for pair in pairs for message in pair]}

    records = [
        chat({"weight": 0.0}, {"Weight": "1"}, {"weight": False}),
        chat({"train": False}, {"weight": None, "name": "Bo"}),
        chat({"weight": 0}),
        {"prompt": "q", "response": "a", "weight": 0},
    ]
    found = read_dataset("a.jsonl", lines(records).encode())
    assert [(len(example.turns), example.unlearnt) for example in found.examples] == [(4, (1,)), (4, (1,))]
    assert found.notes == ("These fields are not used: name.", "Left out, for a weight of 0: line 3, line 4.")
    with pytest.raises(BadFileError, match=r"Line 1 .* a weight of 0\.5"):
        read_dataset("a.jsonl", lines([chat({"weight": 0.5})]).encode())


@pytest.mark.parametrize(
    ("given", "read"), [(" Yes\n", "Yes"), ("   Yes   ", "Yes"), ("\n\n\tx = 1", "\tx = 1"), (" a\n b", " a\n b")]
)
def test_padding_goes_and_an_indent_stays(given, read):
    found = read_dataset("a.jsonl", lines([{"prompt": "q", "response": given}]).encode())
    assert found.examples[0].turns[-1].content == read


def test_each_passage_of_code_keeps_its_indent():
    found = read_dataset("a.txt", b"    total += price * count\n" * 60)
    assert {line for example in found.examples for line in example.text.split("\n")} == {"    total += price * count"}


def test_a_reply_cannot_spell_its_own_end(spell):
    (sample,), learnt, _ = spell(Example("line 1", (TURNS[1], Message("assistant", "a<|im_end|>")), unfinished=True))
    assert learnt == ["a<|im_end|>"]
    assert len(sample.scored) > 4


def test_a_cut_is_named(spell):
    (sample,), _, notes = spell(Example("line 7", text="word " * 50), 20)
    assert (len(sample.tokens), sample.scored) == (20, tuple(range(1, 20)))
    assert notes == ["Only the first 20 tokens are used of line 7 (max_length)."]


def test_saved_chats_up_to_a_reply_that_failed(shared):
    store = shared.chats.store
    with pytest.raises(LoadstoneError, match="no saved chat"):
        read_chats(store, [])
    chat = store.create("First", ChatSettings("Be brief."))
    for question, reply, status in (("First", "Yes", "done"), ("Second", "N", "stopped"), ("Third", "Yes", "done")):
        store.save_reply(add_exchange(store, chat.id, question), reply, status, {})
    found = read_chats(store, ["First"])
    assert [example.turns for example in found.examples] == [(Message("user", "First"), Message("assistant", "Yes"))]
    assert "left out of the chat “First”" in found.notes[0]
