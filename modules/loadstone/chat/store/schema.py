"""The chat database's tables, version by version, and the functions that its triggers call."""

import json
import re

# Scripts with no spaces between words, and signs such as emoji. The index takes each of these for a word.
# It is part of the format: taking a message out of the index needs the words that went in.
UNSPACED = re.compile("([\u0900-\u109f\u1780-\u17ff\u2190-\ud7ff\uf900-\U0010ffff])")
_PICTURES = re.compile(r'"pictures": ?\[([0-9a-f", ]*)\]')  # no text can match: its quotes are escaped in JSON
# Tables whose rows need no other, and whose keys mean the same in every database. Merging and recovery copy them.
KEYED_TABLES = ("draft_files", "pictures", "notebooks", "projects", "project_documents", "preferences", "allowed_tools")
# Entry n takes the schema from version n to n + 1. Released entries never change.
MIGRATIONS = (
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
    """
    CREATE TABLE projects (
        id TEXT PRIMARY KEY,
        name TEXT NOT NULL,
        settings TEXT NOT NULL,
        created REAL NOT NULL,
        deleted REAL,
        former_chats TEXT NOT NULL DEFAULT '[]'  -- JSON: the ids of those that it held when it was deleted
    );
    CREATE TABLE project_documents (
        id TEXT PRIMARY KEY,
        project_id TEXT NOT NULL,
        name TEXT NOT NULL,
        size INTEGER NOT NULL,
        deleted REAL,
        embedder TEXT NOT NULL DEFAULT '',
        passages TEXT NOT NULL DEFAULT '[]',  -- JSON
        vectors BLOB,  -- one for each passage, of little-endian 32-bit floats
        text TEXT NOT NULL
    );
    CREATE INDEX documents_by_project ON project_documents (project_id);
    CREATE TRIGGER project_erased AFTER DELETE ON projects BEGIN
        DELETE FROM project_documents WHERE project_id = old.id;
    END;
    ALTER TABLE chats ADD COLUMN project_id TEXT;
    CREATE INDEX chats_by_project ON chats (project_id, updated);
    ALTER TABLE chats ADD COLUMN source TEXT;  -- what an imported chat is known by, so that it is imported once
    CREATE INDEX chats_by_source ON chats (source) WHERE source IS NOT NULL;
    ALTER TABLE messages ADD COLUMN source TEXT;  -- the same within its chat, so that a later export adds what is new
    CREATE TABLE allowed_tools (  -- those that run without asking
        server TEXT NOT NULL,
        tool TEXT NOT NULL,
        fingerprint TEXT NOT NULL,
        PRIMARY KEY (server, tool)
    );
    CREATE TABLE preferences (name TEXT PRIMARY KEY, value TEXT NOT NULL);  -- each value is JSON

    CREATE TABLE notebooks (
        id TEXT PRIMARY KEY,
        title TEXT NOT NULL,
        created REAL NOT NULL,
        updated REAL NOT NULL,
        deleted REAL
    );
    INSERT INTO notebooks (id, title, created, updated)
        SELECT lower(hex(randomblob(16))), 'Notebook', strftime('%s'), strftime('%s') FROM notebook LIMIT 1;
    ALTER TABLE notebook ADD COLUMN notebook_id TEXT NOT NULL DEFAULT '';  -- each row is a step of that notebook
    UPDATE notebook SET notebook_id = (SELECT id FROM notebooks);
    CREATE INDEX notebook_steps ON notebook (notebook_id, undone);
    CREATE TRIGGER notebook_erased AFTER DELETE ON notebooks BEGIN
        DELETE FROM notebook WHERE notebook_id = old.id;
    END;

    -- A message or a draft's file uses each digest in any list of "pictures" in its JSON. The triggers note that, so
    -- whatever copies a message keeps its pictures.
    CREATE TABLE pictures (digest TEXT PRIMARY KEY, thumbnail BLOB, data BLOB NOT NULL);
    CREATE TABLE picture_uses (
        digest TEXT NOT NULL,
        message_id INTEGER REFERENCES messages (id) ON DELETE CASCADE,
        draft_file_id TEXT REFERENCES draft_files (id) ON DELETE CASCADE,
        UNIQUE (message_id, digest),
        UNIQUE (draft_file_id, digest)
    );
    CREATE INDEX picture_uses_by_digest ON picture_uses (digest);
    CREATE TRIGGER pictures_sent AFTER INSERT ON messages WHEN instr(new.details, '"pictures"') BEGIN
        INSERT OR IGNORE INTO picture_uses (digest, message_id)
            SELECT value, new.id FROM json_each(digests(new.details));
    END;
    CREATE TRIGGER pictures_added AFTER UPDATE OF details ON messages WHEN instr(new.details, '"pictures"') BEGIN
        INSERT OR IGNORE INTO picture_uses (digest, message_id)
            SELECT value, new.id FROM json_each(digests(new.details));
    END;
    CREATE TRIGGER pictures_drafted AFTER INSERT ON draft_files BEGIN
        INSERT OR IGNORE INTO picture_uses (digest, draft_file_id)
            SELECT value, new.id FROM json_each(digests(new.file));
    END;
    CREATE TRIGGER picture_unused AFTER DELETE ON picture_uses BEGIN
        DELETE FROM pictures WHERE digest = old.digest
            AND NOT EXISTS (SELECT 1 FROM picture_uses WHERE digest = old.digest);
    END;
    """,
)


def spaced(text: str) -> str:
    return text if text.isascii() else " ".join(UNSPACED.split(text))


def digests(stored: str) -> str:
    """The pictures that some JSON names, as a JSON list. SQLite's own parser would refuse a NaN in it."""
    return json.dumps(re.findall("[0-9a-f]{64}", " ".join(_PICTURES.findall(stored))))
