"""The notebook's text when several tabs write to it."""

from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadstone.chat.notebook.store import Notebooks
from loadstone.chat.notebook.text_merge import merge_texts
from loadstone.chat.store.chats import ChatStore


@pytest.mark.parametrize(
    ("base", "first", "second", "merged"),
    [
        ("", "Mine", "Yours", "Mine\nYours"),
        ("One.", "One. Two.", "One. Three.", "One. Two. Three."),
        ("a b c d e", "A b c d E", "a b C d e", "A b C d E"),
        ("Keep this. Cut that.", "Keep this.", "Now: Keep this. Cut that. Add.", "Now: Keep this. Add."),
        ("the cat sat", "", "the cat never sat", "never "),
        ("a cat", "a cow", "a car", "a cow\ncar"),
        ("今日は晴れ", "今日は晴れです", "東京の今日は晴れ", "東京の今日は晴れです"),
        ("Sent", "Sent twi", "Sent twice", "Sent twice"),
    ],
)
def test_two_edits_are_merged(base, first, second, merged):
    assert merge_texts(base, first, second) == merged


@given(st.data())
def test_no_word_that_either_side_has_added_is_lost(data):
    base = data.draw(st.lists(st.sampled_from(["a", "b", "c"]), max_size=12))
    sides = []
    for added in ("first", "second"):
        words = [word for word in base if data.draw(st.booleans())]
        words.insert(data.draw(st.integers(0, len(words))), added)
        sides.append(" ".join(words))
    merged = merge_texts(" ".join(base), *sides)
    assert (merged.count("first"), merged.count("second")) == (1, 1)


def test_a_merge_is_a_step_of_its_own(tmp_path):
    with closing(ChatStore(tmp_path / "chats.db")) as store:
        notebook = Notebooks(store.database)
        notebook.save("One", "first tab", base="")
        notebook.save("Two", "second tab", base="")
        notebook.save("Two more", "second tab", base="Two")
        assert notebook.page().text == "Two more\nOne"
        notebook.undo()
        assert notebook.page().text == "Two\nOne"


def test_each_notebook_has_its_own_text_and_steps(tmp_path):
    with closing(ChatStore(tmp_path / "chats.db")) as store:
        notebooks = Notebooks(store.database)
        story, poem, unused = notebooks.find(), notebooks.create(), notebooks.create()
        for text, key in (("Once", story), ("# Rain\nfalls", poem), ("Once upon", story)):
            notebooks.save(text, text, None, key)
        notebooks.undo(poem)
        notebooks.save("Once upon a time", "me", None, story)  # this must not take the poem's step to redo
        notebooks.redo(poem)
        notebooks.rename(story, " A  story ")
        assert notebooks.titles() == {unused: "Untitled", poem: "Rain", story: "A story"}
        assert [notebooks.page(key).text for key in (poem, story, "")] == ["# Rain\nfalls", *["Once upon a time"] * 2]

        assert (notebooks.delete(unused), notebooks.delete(story), notebooks.find(story)) == (False, True, poem)
        notebooks.save("Once upon a time, more", "another tab", "Once upon a time", story)
        assert ([*notebooks.titles()], notebooks.page(story).text) == ([poem, story], "Once upon a time, more")
