"""Failures that a user can act on. Each message names the cause and, where there is one, the cure."""


class LoadstoneError(Exception):
    """`status` and `code` are what the HTTP API reports."""

    status = 400
    code = "invalid_request"


class BadFileError(LoadstoneError):
    code = "bad_file"


class ForbiddenError(LoadstoneError):
    status = 403
    code = "forbidden"


class NotFoundError(LoadstoneError):
    status = 404
    code = "not_found"


class LoadError(LoadstoneError):
    code = "model_load_failed"


class OutOfMemoryError(LoadError):
    def __init__(self, message: str, on_gpu: bool = False) -> None:
        super().__init__(message)
        self.on_gpu = on_gpu


class NoModelError(LoadstoneError):
    code = "no_model_loaded"

    def __init__(self, message: str = "No model is loaded. Choose one in the model list, then try again.") -> None:
        super().__init__(message)


class ContextOverflowError(LoadstoneError):
    code = "context_length_exceeded"


class TooLargeError(LoadstoneError):
    status = 413
    code = "too_large"


class BusyError(LoadstoneError):
    status = 429
    code = "busy"


class DivergedError(LoadstoneError):
    code = "training_diverged"


class WorkerError(LoadstoneError):
    status = 500
    code = "worker_failed"


class RemoteError(LoadstoneError):
    status = 502
    code = "remote_failed"


class CancelledError(LoadstoneError):
    status = 409
    code = "cancelled"
