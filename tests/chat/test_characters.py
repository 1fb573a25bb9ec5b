"""Characters and presets: their files, and other apps' files of them."""

import base64
import errno
import io
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from loadstone.chat.cards import Characters, read_character
from loadstone.chat.characters import Character, Lore
from loadstone.chat.presets import Presets, read_preset
from loadstone.errors import ForbiddenError, LoadstoneError, NotFoundError
from loadstone.people import OWNER, Person, acting_as
from tests.support.chats import answer, picture, prompt_of, texts, with_template
from tests.support.data import DATA, outside

V1 = {"name": "Ada", "description": "A pilot.", "personality": "Calm", "first_mes": "Hi, {{user}}.", "mes_example": "e"}
V2 = {"spec": "chara_card_v2", "spec_version": "2.0", "data": V1 | {"alternate_greetings": ["Yo"]}}
V3 = {"spec": "chara_card_v3", "spec_version": "3.0", "data": V1 | {"name": "Ada 3"}}


@pytest.fixture
def characters(tmp_path):
    return Characters(tmp_path / "characters")


@pytest.fixture
def presets(tmp_path):
    return Presets(tmp_path / "data" / "presets")


def test_a_card_as_json_one_with_no_name_and_a_picture_with_none(characters):
    nameless = json.dumps(V2 | {"data": V1 | {"name": ""}}).encode()
    outcome = characters.import_files({"a.json": json.dumps(V2).encode(), "Bo.json": nameless, "cat.png": picture()})
    ada, bo = map(characters.get, outcome.keys)
    assert (ada.description, ada.greetings) == ("A pilot.\n\nPersonality: Calm", ["Hi, {{user}}.", "Yo"])
    assert (bo.name, "has no name" in outcome.notes[0]) == ("Bo", True)
    assert [problem[:53] for problem in outcome.problems] == ["cat.png is a picture with no character card in it. Ed"]


@pytest.mark.parametrize(
    ("chunks", "name"), [({"chara": V1}, "Ada"), ({"Chara": V2}, "Ada"), ({"chara": V2, "ccv3": V3}, "Ada 3")]
)
def test_png_cards(chunks, name):
    character = read_character("card.png", picture(**chunks), [])
    assert (character.name, character.example_dialogue) == (name, "e")
    assert Image.open(io.BytesIO(base64.b64decode(character.picture))).size == (256, 384)


def test_yaml_with_its_picture_twice_and_back_from_its_export(characters):
    files = {
        "No.YAML": b"\xef\xbb\xbfName: No\r\n\r\ngreeting: 007\r\ncontext: |\r\n  a\r\n  b\r\n",
        "no.png": picture(),
    }
    first, second = (characters.get(characters.import_files(files).keys[0]) for _ in range(2))
    assert (first.name, first.greetings, first.description, second.name) == ("No", ["007"], "a\nb", "No (2)")
    again = read_character("x.json", characters.as_file(first), [])
    assert (again.description, bool(again.picture)) == ("a\nb", True)


@given(st.integers(0, 2000), st.binary(max_size=8))
def test_a_damaged_card_is_read_or_named(at, junk):
    data = picture(chara=V2)
    try:
        outcome = read_character("card.png", data[:at] + junk + data[at + 8 :], []).name
    except LoadstoneError as error:
        outcome = str(error)
    assert "card" in outcome or outcome.startswith("A")


def test_other_apps_own_files(characters, presets):
    def files(*names):
        return {outside(name).name: outside(name).read_bytes() for name in names}

    card, native = map(
        characters.get, characters.import_files(files("cards/v2-card.png", "textgen/character.yaml")).keys
    )
    assert (card.name, len(card.lore), bool(card.picture), native.name) == ("Seraphina", 4, True, "AI")
    outcome = presets.import_files(files("textgen/preset.yaml", "textgen/preset-2023.txt"))
    new, old = (presets.get(key).sampling for key in outcome.keys)
    assert (new["min_p"], new["xtc_probability"], old["top_k"], old["repetition_penalty"]) == (0.02, 0.5, 40, 1.2)
    assert outcome.notes == ["These keys of preset-2023.txt have no effect here: early_stopping."]


def test_what_the_model_is_told_of_a_character(shared):
    with_template(shared.settings.model_dirs[0] / "plain", ["Yes"])
    shared.models.load("plain")
    lore = [Lore("Zeta is her ship.", ["zeta"]), Lore("Unsaid.", ["moon"])]
    ada = Character(
        "Ada", "{{char}} flies.", ["Hi, <USER>.", "Yo"], "<START>\n{{user}}: x", "Bo", "kobold-fp32", lore=lore
    )
    chat_id = shared.chats.greet(shared.characters.save(ada), {})
    assert texts(shared.chats.store, chat_id) == ["Hi, Bo."]
    assert prompt_of(shared, shared.chats.send(chat_id, "ZETA?", {})) == (
        "[system]You are Ada, talking with Bo.\n\nAda flies.\n\nExample dialogue:\nBo: x\n\nZeta is her ship.\n"
        "[assistant]Hi, Bo.\n[user]ZETA?\n[assistant]"
    )
    assert answer(shared, chat_id).details["soft_prompt"] == "kobold-fp32"
    assert shared.chats.store.find(chat_id).title == "Ada: ZETA?"
    shared.characters.remove("Ada")
    assert prompt_of(shared, shared.chats.send(chat_id, "Still there?", {})).startswith("[assistant]Hi, Bo.\n[user]")


def test_a_preset_keeps_its_name_and_stays_in_its_folder(presets, tmp_path):
    names = ["../x", "a: b", "a/ b", "CON", "x"]
    for number, name in enumerate(names):
        presets.keep(name, {"top_k": number})
    presets.keep("A: B", {"top_k": 9})
    stored = Presets(tmp_path / "data" / "presets").all().values()
    assert {one.name: one.sampling["top_k"] for one in stored} == {"../x": 0, "A: B": 9, "a/ b": 2, "CON": 3, "x": 4}
    assert {path.parent for path in tmp_path.rglob("*") if path.is_file()} == {tmp_path / "data" / "presets"}


def test_old_presets_have_their_own_defaults_and_are_never_run():
    notes = []
    _, sampling = read_preset("p.txt", b"temperature=5,\nnum_beams=__import__('os')\n", notes)
    assert (sampling["temperature"], sampling["top_k"]) == (1.99, 50)
    _, sampling = read_preset("p.yaml", b'do_sample: false\ntfs: 0.9\ndry_sequence_breakers: \'"\\n", "a"\'', notes)
    assert (sampling["temperature"], sampling["dry_sequence_breakers"]) == (0, ["\n", "a"])
    assert [note.rpartition(": ")[2] for note in notes] == ["num_beams.", "tfs."]


@pytest.mark.parametrize(
    "text",
    [
        (DATA / "inputs" / "preset-thousands.yaml").read_text(),
        "temperature=0,7\ntop_k=1,000,",
        "Temperature: 0,700\nTop K: 1 000",
        "```yaml\ntemperature:\xa0.7\ntop-k: 1000.0\n```\n",
    ],
)
def test_numbers_as_people_write_them(presets, text):
    sampling = presets.get(*presets.import_files({"p.yaml": text.encode()}).keys).sampling
    assert (sampling["temperature"], sampling["top_k"]) == (0.7, 1000)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("top_k: 1.000", "read in two ways"),
        ("top_k: 1,5", "whole number"),
        ('{"top_k": 1,000}', "a comma splits the number"),
        ("top_k: 40\nTop_K: 50", "gives top_k twice"),
        ("top_k=40\ntop_k=50", "gives top_k twice"),
    ],
)
def test_a_number_that_is_in_doubt_is_refused(presets, text, words):
    outcome = presets.import_files({"p.yaml": text.encode()})
    assert (outcome.keys, words in outcome.problems[0]) == ([], True)


def test_a_characters_unused_keys_are_named(characters):
    files = {
        "a.yaml": (DATA / "inputs" / "character-unknown-keys.yaml").read_bytes(),
        "b.yaml": b"name: B\ngreeting: Hi\nfirst_mes: Yo\ncontext: null\navatar:",
        "c.json": json.dumps(V1 | V2).encode(),
    }
    outcome = characters.import_files(files)
    assert outcome.notes == [
        "These keys of a.yaml have no effect here: greting, persona.",
        "These keys of b.yaml have no effect here: first_mes.",
    ]
    assert characters.get("B").description == ""


def test_a_file_that_cannot_be_stored_leaves_no_trace(characters, presets, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    for json_store, text in ((characters, b"greeting: Hi\nother: 1"), (presets, b"top_k: 1\nother: 1")):
        outcome = json_store.import_files({"a.yaml": text})
        assert (outcome.keys, outcome.notes, "No space" in outcome.problems[0]) == ([], [], True)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_a_bad_preset_is_named(presets):
    outcome = presets.import_files({"a.yaml": b"top_p: 7", "b.yaml": b"top_k: many", "c.yaml": b"[", "d.txt": b"x=1"})
    assert [name in problem for name, problem in zip(["a.", "b.", "c.", "d."], outcome.problems, strict=True)] == [
        True
    ] * 4
    assert presets.all() == {}


def test_version_1_of_each_opens_whole(tmp_path):
    for kind in ("preset", "character"):
        (tmp_path / kind).mkdir()
        shutil.copy(DATA / "stored" / f"{kind}-v1.json", tmp_path / kind / "one.json")
    preset, character = Presets(tmp_path / "preset").get("one"), Characters(tmp_path / "character").get("one")
    assert (preset.name, preset.sampling["dry_multiplier"], preset.sampling["top_k"]) == ("a: b", 0.8, 40)
    lore = [Lore("Her ship.", ["Zeta"], ["ship"], case_sensitive=True)]
    assert character == Character(
        "Ada", "A pilot.", ["Hi", "Yo"], "e", "Bo", "pirate", "", "Be brief.", lore, 3, {"tags": []}
    )


def test_each_person_has_their_own_beside_the_shared_ones(characters, presets):
    ada, bob = Person("ada", is_admin=True), Person("bob", is_admin=False)

    def names(person):
        with acting_as(person):
            return [one.name for one in characters.all().values()]

    shared = characters.save(Character("Guide"))
    presets.keep("Cold", {"temperature": 0})
    with acting_as(ada):
        adas = characters.save(Character("Pilot"))
    with acting_as(bob):
        bobs = characters.save(Character("Pilot", "Mine"))
        assert presets.get(presets.keep("Cold", {"temperature": 1})).name == "Cold (2)"
        for forbidden in (characters.remove, lambda key: characters.save(Character("Guide", "Changed"), key)):
            with pytest.raises(ForbiddenError):
                forbidden(shared)
        with pytest.raises(ForbiddenError):
            characters.share(bobs, True)
        with pytest.raises(NotFoundError):
            characters.get(adas)
        removal = characters.remove(bobs)
    assert [names(one) for one in (OWNER, ada, bob)] == [["Guide"], ["Guide", "Pilot"], ["Guide"]]
    assert [one.sampling["temperature"] for one in presets.all().values()] == [0]
    with acting_as(ada):
        assert characters.removed_since(0) == {}
        with pytest.raises(NotFoundError):
            characters.restore(removal)
        characters.share(adas, True)
    with acting_as(bob):
        assert (characters.removed_since(0), characters.restore(removal)) == ({removal: "Pilot"}, bobs)
        assert (characters.get(adas).description, characters.find("pilot")) == ("", bobs)  # its id has stayed
    characters.erase(characters.remove(shared))
    assert (characters.removed_since(0), characters.save(Character("Guide"))) == ({}, "Guide-2")
