"""Each person's SQLite database of chats."""
