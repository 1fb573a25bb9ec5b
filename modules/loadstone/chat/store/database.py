"""The SQLite file: its schema, its version, and transactions on it."""

import re
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from loadstone.errors import LoadstoneError

# Scripts with no spaces between words, and signs such as emoji. The index takes each of these for a word.
# It is part of the format: taking a message out of the index needs the words that went in.
UNSPACED = re.compile("([\u0900-\u109f\u1780-\u17ff\u2190-\ud7ff\uf900-\U0010ffff])")
# Entry n takes the schema from version n to n + 1. Released entries never change.
_MIGRATIONS = (
    """
    CREATE TABLE chats (
        id TEXT PRIMARY KEY,
        title TEXT NOT NULL,
        settings TEXT NOT NULL,
        head_id INTEGER,  -- the last message of the branch on show
        created REAL NOT NULL,
        updated REAL NOT NULL
    );
    CREATE INDEX chats_by_update ON chats (updated);
    CREATE TABLE messages (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        chat_id TEXT NOT NULL REFERENCES chats (id) ON DELETE CASCADE,
        parent_id INTEGER,
        role TEXT NOT NULL,
        content TEXT NOT NULL,
        status TEXT NOT NULL,
        details TEXT NOT NULL,
        created REAL NOT NULL
    );
    CREATE INDEX messages_by_chat ON messages (chat_id);
    CREATE INDEX messages_streaming ON messages (status) WHERE status = 'streaming';
    """,
    "",  # a chat's settings may now hold strength, blend_with, blend and stacked, which version 1 could not read
    """
    ALTER TABLE chats ADD COLUMN pinned INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE chats ADD COLUMN comparing INTEGER NOT NULL DEFAULT 0;  -- the last replies stand side by side
    ALTER TABLE chats ADD COLUMN named INTEGER NOT NULL DEFAULT 1;  -- 0: the first message will give the title
    ALTER TABLE chats ADD COLUMN deleted REAL;
    ALTER TABLE messages ADD COLUMN deleted REAL;
    CREATE INDEX chats_pinned ON chats (updated) WHERE pinned;
    CREATE INDEX chats_deleted ON chats (deleted) WHERE deleted IS NOT NULL;
    CREATE INDEX messages_deleted ON messages (deleted) WHERE deleted IS NOT NULL;
    DROP INDEX messages_by_chat;
    CREATE INDEX messages_by_parent ON messages (chat_id, parent_id);
    CREATE TABLE traces (
        message_id INTEGER PRIMARY KEY REFERENCES messages (id) ON DELETE CASCADE,
        packed BLOB NOT NULL  -- JSON under zlib: a reply's prompt, and its tokens' scores
    );
    CREATE TABLE notebook (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        text TEXT NOT NULL,
        writer TEXT NOT NULL,  -- while it stays the same, its changes are one step to undo
        undone INTEGER NOT NULL DEFAULT 0
    );

    CREATE VIRTUAL TABLE title_words USING fts5 (title, chat_id UNINDEXED, tokenize = 'unicode61 remove_diacritics 2');
    INSERT INTO title_words SELECT spaced(title), id FROM chats ORDER BY created;
    CREATE TRIGGER chat_added AFTER INSERT ON chats BEGIN
        INSERT INTO title_words VALUES (spaced(new.title), new.id);
    END;
    CREATE TRIGGER chat_renamed AFTER UPDATE OF title ON chats BEGIN
        UPDATE title_words SET title = spaced(new.title) WHERE chat_id = new.id;
    END;
    CREATE TRIGGER chat_erased AFTER DELETE ON chats BEGIN
        DELETE FROM title_words WHERE chat_id = old.id;
    END;

    -- A reply is indexed when it ends, not at each of its saves. The prefixes are for a search as it is typed.
    CREATE VIRTUAL TABLE message_words USING fts5 (
        content, content = '', tokenize = 'unicode61 remove_diacritics 2', detail = none, prefix = '1 2 3 4'
    );
    INSERT INTO message_words (rowid, content) SELECT id, spaced(content) FROM messages WHERE status != 'streaming';
    CREATE TRIGGER message_added AFTER INSERT ON messages WHEN new.status != 'streaming' BEGIN
        INSERT INTO message_words (rowid, content) VALUES (new.id, spaced(new.content));
    END;
    CREATE TRIGGER message_changed AFTER UPDATE OF content, status ON messages BEGIN
        INSERT INTO message_words (message_words, rowid, content)
            SELECT 'delete', old.id, spaced(old.content) WHERE old.status != 'streaming';
        INSERT INTO message_words (rowid, content) SELECT new.id, spaced(new.content) WHERE new.status != 'streaming';
    END;
    CREATE TRIGGER message_erased AFTER DELETE ON messages WHEN old.status != 'streaming' BEGIN
        INSERT INTO message_words (message_words, rowid, content) VALUES ('delete', old.id, spaced(old.content));
    END;
    """,
    """
    -- Of the messages with one parent, the one with the highest was on show last.
    ALTER TABLE messages ADD COLUMN shown_rank INTEGER NOT NULL DEFAULT 0;
    -- An edit is followed by copies of what followed the old text. Each names the first message of its kind.
    ALTER TABLE messages ADD COLUMN origin_id INTEGER;
    CREATE INDEX messages_by_origin ON messages (origin_id) WHERE origin_id IS NOT NULL;
    ALTER TABLE messages ADD COLUMN deleted_alone INTEGER NOT NULL DEFAULT 0;  -- 1: what followed it stayed
    CREATE TABLE draft_files (
        id TEXT PRIMARY KEY,
        created REAL NOT NULL,
        file TEXT NOT NULL  -- JSON: an attachment of a message that has not been sent yet
    );
    """,
)


def spaced(text: str) -> str:
    return text if text.isascii() else " ".join(UNSPACED.split(text))


class StorageError(LoadstoneError):
    status = 500
    code = "storage_failed"


class DamagedError(StorageError):
    pass


def damage_mark(path: Path) -> Path:
    """Tells the next start of damage that was met on the way. Looking for it there would take too long."""
    return path.with_name(f".{path.name}.damaged")


class Database:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()  # one transaction at a time on the one connection
        with self._explained(), ExitStack() as unless_opened:
            self._connection = sqlite3.connect(path, check_same_thread=False, timeout=10)
            unless_opened.callback(self._connection.close)
            self._connection.create_function("spaced", 1, spaced, deterministic=True)
            (version,) = self._connection.execute("PRAGMA user_version").fetchone()
            if version > len(_MIGRATIONS):
                raise StorageError(f"{path} was written by a newer Loadstone. Update this one.")
            self._connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA foreign_keys=ON;")
            for number, script in enumerate(_MIGRATIONS[version:], version + 1):
                self._connection.executescript(f"BEGIN; {script} PRAGMA user_version={number}; COMMIT;")
            unless_opened.pop_all()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._explained(), self._connection:
            yield self._connection

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
                with suppress(OSError):
                    damage_mark(self.path).touch()
                raise DamagedError(
                    f"The chat database {self.path} is damaged ({error}). Start Loadstone's server again: it will "
                    "keep the file aside, and copy all that can be read into a new one."
                ) from None
            raise StorageError(
                f"The chat database {self.path} cannot be used: {error}. Check that the disk has room and is writable."
            ) from None
