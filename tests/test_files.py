"""Turning bytes into text."""

import random

import pytest

from loadstone.errors import BadFileError
from loadstone.files import decode_text
from scripts.harness import ROOT

# Each looks like another encoding's mark, a declaration of one, or the start of a binary format.
MISLEADING = [
    "+/v8", "+AGE-", "~{", "~}", "\x1b$B", "\x1b[0m", '<meta charset="utf-16">', '<meta charset="shift_jis">',
    "# coding: cp1251\n", "MZ", "GIF89a", "ID3", "%PDF-1.4", "\\", "\x01", "\x85", "é", "語", "🙂", "\n", " ",
    "word" * 9,
]  # fmt: skip


def test_utf_8_is_never_misread():
    chance = random.Random(0)
    for _ in range(1500):
        text, notes = "".join(chance.choices(MISLEADING, k=chance.randint(0, 6))), []
        assert (decode_text(text.encode(), "a", notes), notes) == (text, [])


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_letter_far_into_a_file_counts(encoding):
    text = "plain words\n" * 50_000 + "Café ouvert"
    assert decode_text(text.encode(encoding), "a") == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_every_unicode_form(encoding):
    assert decode_text("prompt,response\r\nCafé?,語\r\n".encode(encoding), "a") == "prompt,response\nCafé?,語\n"


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Café?"),
        ("cp1252", "item,price\ntea,£5"),
        ("cp1252", "½ cup"),
        ("cp1252", "à la"),
        ("cp1252", "«oui»"),
        ("cp1252", "Müller,mañana,£5"),
        ("cp1252", "I don’t know – it’s “fine”, and costs €5"),
        ("cp1250", "Jaka jest dziś pogoda w Łodzi? Dziękuję, już wiem, że są chmury."),
        ("cp1251", "Какая сегодня погода?"),
        ("cp1253", "Τι καιρό κάνει σήμερα;"),
        ("cp932", "今日の天気はどうですか。"),
        ("gbk", "今天天气怎么样？"),
        ("cp949", "오늘 날씨는 어떻습니까?"),
    ],
)
def test_what_excel_saves_around_the_world_is_read_and_the_guess_is_named(encoding, text):
    notes = []
    assert decode_text(text.encode(encoding), "a.csv", notes) == text
    assert "a.csv is not UTF-8, and was read as" in notes[0]


def test_a_picture_is_not_text():
    with pytest.raises(BadFileError, match=r"^a\.png is not text"):
        decode_text((ROOT / "docs" / "images" / "chat.png").read_bytes(), "a.png")
