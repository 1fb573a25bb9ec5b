BEGIN TRANSACTION;
CREATE TABLE chats (
        id TEXT PRIMARY KEY,
        title TEXT NOT NULL,
        settings TEXT NOT NULL,
        head_id INTEGER,  -- the last message of the branch on show
        created REAL NOT NULL,
        updated REAL NOT NULL
    );
INSERT INTO "chats" VALUES('a1c992753d1542e785a78f397ee2376f','Hi','{"system_prompt": "", "soft_prompt": "a", "sampling": {}, "max_tokens": null, "seed": null, "stop": [], "strength": 0.5, "blend_with": "b", "blend": 0.25, "stacked": ["c"]}',2,1.79821045082997131342e+09,1.79821045083075642585e+09);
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
INSERT INTO "messages" VALUES(1,'a1c992753d1542e785a78f397ee2376f',NULL,'user','Hi','done','{}',1.79821045083060598369e+09);
INSERT INTO "messages" VALUES(2,'a1c992753d1542e785a78f397ee2376f',1,'assistant','Ahoy','done','{}',1.79821045083075642585e+09);
CREATE INDEX chats_by_update ON chats (updated);
CREATE INDEX messages_by_chat ON messages (chat_id);
CREATE INDEX messages_streaming ON messages (status) WHERE status = 'streaming';
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('messages',2);
COMMIT;
PRAGMA user_version=2;
