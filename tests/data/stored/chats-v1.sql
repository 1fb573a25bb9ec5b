BEGIN TRANSACTION;
CREATE TABLE chats (
        id TEXT PRIMARY KEY,
        title TEXT NOT NULL,
        settings TEXT NOT NULL,
        head_id INTEGER,  -- the last message of the branch on show
        created REAL NOT NULL,
        updated REAL NOT NULL
    );
INSERT INTO "chats" VALUES('7c0172ac41c647efb4c9657d03d925e6','Héllo 🙂','{"system_prompt": "Be brief.", "soft_prompt": "pirate", "sampling": {"temperature": 0.5}, "max_tokens": 99, "seed": 7, "stop": ["END"]}',3,1.79819762597952246662e+09,1.79819762599114203456e+09);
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
INSERT INTO "messages" VALUES(1,'7c0172ac41c647efb4c9657d03d925e6',NULL,'user','Héllo 🙂','done','{}',1.79819762598287439343e+09);
INSERT INTO "messages" VALUES(2,'7c0172ac41c647efb4c9657d03d925e6',1,'assistant','Hi','done','{"model": "org/a", "loader": "fp16", "runtime": "torch"}',1.79819762598298263549e+09);
INSERT INTO "messages" VALUES(3,'7c0172ac41c647efb4c9657d03d925e6',1,'assistant','Ahoy','streaming','{}',1.79819762599114203456e+09);
CREATE INDEX chats_by_update ON chats (updated);
CREATE INDEX messages_by_chat ON messages (chat_id);
CREATE INDEX messages_streaming ON messages (status) WHERE status = 'streaming';
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('messages',3);
COMMIT;
PRAGMA user_version=1;
