"""Finds chats by the words of their titles and messages."""

import re
import unicodedata
from dataclasses import dataclass
from functools import lru_cache

from loadstone.chat.store.database import Database
from loadstone.chat.store.schema import UNSPACED, spaced

_WORD = re.compile(r"[^\W_]+")
_BEFORE, _AFTER = 24, 90
_MOST_TERMS = 16
_TEXTS = "messages m CROSS JOIN chats c ON c.id = m.chat_id WHERE c.deleted IS NULL AND m.deleted IS NULL"
# Where titles and texts are looked for. The order is the index's own, so the work ends with the last hit.
_INDEXED = (
    "title_words(?) w CROSS JOIN chats c ON c.id = chat_id WHERE c.deleted IS NULL {} ORDER BY w.rowid DESC",
    f"message_words(?) w CROSS JOIN {_TEXTS} AND m.id = w.rowid {{}} ORDER BY w.rowid DESC",
)
_UNINDEXED = ("chats c WHERE c.deleted IS NULL {} ORDER BY created DESC", f"{_TEXTS} {{}} ORDER BY m.id DESC")


@dataclass(frozen=True)
class Hit:
    chat_id: str
    title: str
    message_id: int | None = None  # None: the title matches
    excerpt: tuple[str, str, str] = ("", "", "")  # before the match, the match, and after it
    origin_id: int | None = None  # which that message shares with its copies


def search(database: Database, query: str, most: int) -> list[Hit]:
    """Titles first, then the newest messages. Each word must begin a word of the text, in any case or accent."""
    query = unicodedata.normalize("NFC", query.replace("\0", " "))
    words = " ".join(f'"{word}"*' for word in _WORD.findall(spaced(query))[:_MOST_TERMS])
    indexed = bool(words) and not UNSPACED.search(query)  # or else the index only narrows down what must be read
    if not (terms := (_WORD.findall(query) if indexed else query.split())[:_MOST_TERMS]):
        return []
    exact = [] if indexed else terms
    values, holds = (*filter(None, [words]), *exact), " AND instr(lower({0}), lower(?))" * len(exact)
    titles, texts = _INDEXED if words else _UNINDEXED
    with database.transaction() as db:
        query = f"SELECT c.id, c.title FROM {titles.format(holds.format('c.title'))} LIMIT ?"
        hits = {chat_id: Hit(chat_id, title) for chat_id, title in db.execute(query, (*values, most))}
        found = db.execute(f"SELECT c.id, c.title, m.id FROM {texts.format(holds.format('m.content'))}", values)
        while len(hits) < most and (row := found.fetchone()):
            if row[0] not in hits:
                query = "SELECT content, coalesce(origin_id, id) FROM messages WHERE id = ?"
                text, origin_id = db.execute(query, (row[2],)).fetchone()
                hits[row[0]] = Hit(row[0], row[1], row[2], _excerpt(text, terms[0], indexed), origin_id)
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
