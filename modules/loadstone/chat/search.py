"""Finds chats by the words of their titles and messages."""

import re
import unicodedata
from dataclasses import dataclass
from functools import lru_cache

from loadstone.chat.database import Database

_WORD = re.compile(r"[^\W_]+")
# Scripts with no spaces between words, and signs such as emoji. The index cannot find these, so the texts are read.
_UNINDEXED = re.compile("[\u0900-\u109f\u1780-\u17ff\u2190-\ud7ff\uf900-\U0010ffff]")
_BEFORE, _AFTER = 24, 90
_MOST_TERMS = 16


@dataclass(frozen=True)
class Hit:
    chat_id: str
    title: str
    message_id: int | None = None  # None: the title matches
    excerpt: tuple[str, str, str] = ("", "", "")  # before the match, the match, and after it


def search(database: Database, query: str, most: int) -> list[Hit]:
    """Titles first, then the newest messages. Each word must begin a word of the text, in any case or accent."""
    query = unicodedata.normalize("NFC", query.replace("\0", " "))
    indexed = bool(_WORD.search(query)) and not _UNINDEXED.search(query)
    terms = (_WORD.findall(query) if indexed else query.split())[:_MOST_TERMS]
    if not terms:
        return []
    if indexed:
        values = [" ".join(f'"{term}"*' for term in terms)]
        titles = "title_words JOIN chats c ON c.id = chat_id WHERE title_words MATCH ?"
        texts = "message_words w JOIN messages m ON m.id = w.rowid JOIN chats c ON c.id = m.chat_id"
        texts, order = f"{texts} WHERE message_words MATCH ?", "w.rowid"
    else:
        values, wanted = terms, " AND ".join(["instr(lower({0}), lower(?))"] * len(terms))
        titles = f"chats c WHERE {wanted.format('title')}"
        texts, order = f"messages m CROSS JOIN chats c ON c.id = m.chat_id WHERE {wanted.format('content')}", "m.id"
    with database.transaction() as db:
        named = db.execute(
            f"SELECT c.id, c.title FROM {titles} AND c.deleted IS NULL ORDER BY updated DESC LIMIT ?", (*values, most)
        )
        hits = {chat_id: Hit(chat_id, title) for chat_id, title in named}
        kept = "c.deleted IS NULL AND m.deleted IS NULL"
        found = db.execute(f"SELECT c.id, c.title, m.id FROM {texts} AND {kept} ORDER BY {order} DESC", values)
        while len(hits) < most and (row := found.fetchone()):
            if row[0] not in hits:
                (text,) = db.execute("SELECT content FROM messages WHERE id = ?", (row[2],)).fetchone()
                hits[row[0]] = Hit(row[0], row[1], row[2], _excerpt(text, terms[0], indexed))
        found.close()
    return list(hits.values())


def _excerpt(text: str, term: str, at_word_start: bool) -> tuple[str, str, str]:
    pattern = r"(?<![^\W_])" * at_word_start + re.escape(_folded(term))
    start, end = match.span() if (match := re.search(pattern, _folded(text))) else (0, 0)
    before = text[max(0, start - _BEFORE) : start]
    return ("…" + before.split(" ", 1)[-1] if start > _BEFORE else before), text[start:end], text[end : end + _AFTER]


def _folded(text: str) -> str:
    """Letter for letter, so that places in it are places in the text."""
    return text.lower() if text.isascii() else "".join(map(_base_letter, text))


@lru_cache(maxsize=4096)
def _base_letter(letter: str) -> str:
    return unicodedata.normalize("NFD", letter.lower())[0]
