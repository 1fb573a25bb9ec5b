"""The tools that one person has allowed to run without asking."""

from loadstone.chat.store.database import Database


class AllowedTools:
    def __init__(self, database: Database) -> None:
        self._database = database

    def of(self, server: str) -> dict[str, str]:
        """Each one's fingerprint, by its name."""
        with self._database.transaction() as db:
            return dict(db.execute("SELECT tool, fingerprint FROM allowed_tools WHERE server = ?", (server,)))

    def add(self, server: str, tool: str, fingerprint: str) -> None:
        with self._database.transaction() as db:
            db.execute("INSERT OR REPLACE INTO allowed_tools VALUES (?, ?, ?)", (server, tool, fingerprint))

    def remove(self, server: str, tool: str) -> None:
        with self._database.transaction() as db:
            db.execute("DELETE FROM allowed_tools WHERE server = ? AND tool = ?", (server, tool))
