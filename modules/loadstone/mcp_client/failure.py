"""What is said when a server fails."""

from loadstone.errors import LoadstoneError


class ServerError(LoadstoneError):
    """Both of its texts have been masked."""

    status = 502
    code = "tool_server_failed"

    def __init__(self, reason: str, printed: str = "") -> None:
        super().__init__(reason)
        self.printed = printed  # it may tell of this machine, so it is only for administrators and the log
