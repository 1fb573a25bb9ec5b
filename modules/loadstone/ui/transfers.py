"""Files to and from the browser. An upload waits in memory for the handler that reads it, and is never served."""

import base64
import threading
import time
import uuid
from collections import Counter
from pathlib import PureWindowsPath
from typing import Literal
from urllib.parse import quote

from fastapi import FastAPI, Request
from starlette.datastructures import UploadFile
from starlette.responses import Response

from loadstone.errors import LoadstoneError, NotFoundError
from loadstone.files import safe_file_name
from loadstone.formats.archives import zipped
from loadstone.formats.spreadsheet import csv_file
from loadstone.lab.charts import as_file
from loadstone.lab.plots import scoreboard_chart
from loadstone.people import Person, acting, require_admin
from loadstone.settings import UPLOAD_PATH
from loadstone.shared import SharedState
from loadstone.softprompts.control_vectors import control_vector_bytes
from loadstone.softprompts.kobold import kobold_bytes
from loadstone.softprompts.peft import peft_files
from loadstone.training.data_files import EXAMPLE_FILE, bundled
from loadstone.training.evaluation import EvaluationJob

_KEPT_SECONDS = 3600
_MOST_UPLOADS = 4096  # for each person, however small they are
_FAILED = "!"  # how the page starts a signal that carries an error instead of an id

Files = dict[str, bytes]


class Uploads:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._kept: dict[str, tuple[float, Files, Person]] = {}  # oldest first
        self._lock = threading.Lock()

    def keep(self, files: Files) -> str:
        with self._lock:
            self._kept[key := uuid.uuid4().hex] = time.monotonic(), files, acting()
        self.prune()
        return key

    def get(self, signal: str, *, last_use: bool = False) -> Files:
        if signal.startswith(_FAILED):
            raise LoadstoneError(signal.removeprefix(_FAILED))
        with self._lock:
            if signal not in self._kept or self._kept[signal][2] != acting():
                raise LoadstoneError("That upload is no longer kept. Choose the file again.")
            return (self._kept.pop(signal) if last_use else self._kept[signal])[1]

    def one(self, signal: str) -> tuple[str, bytes]:
        return next(iter(self.get(signal).items()))

    def prune(self) -> None:
        with self._lock:
            totals = Counter[Person]()  # so that nobody's uploads push out another's
            for key, (arrived, files, person) in reversed([*self._kept.items()]):
                totals[person] += max(sum(map(len, files.values())), self._most_bytes // _MOST_UPLOADS)
                if totals[person] > self._most_bytes or time.monotonic() - arrived > _KEPT_SECONDS:
                    del self._kept[key]


def add_transfer_routes(app: FastAPI, shared: SharedState, uploads: Uploads) -> None:
    @app.post(UPLOAD_PATH)
    async def upload(request: Request) -> dict[str, str]:
        async with request.form() as form:
            parts = [part for part in form.getlist("file") if isinstance(part, UploadFile)]
            files = {PureWindowsPath(part.filename or "").name: await part.read() for part in parts}
        if not files or len(files) < len(parts):
            raise LoadstoneError("Choose one file or more, each with a name of its own.")
        return {"id": uploads.keep(files)}

    @app.get("/ui/soft-prompt")
    def download(name: str, format: Literal["kobold", "peft", "gguf"]) -> Response:
        prompt, stem = shared.soft_prompts.get(name), safe_file_name(name)
        if format == "gguf":
            return file_download(f"{stem}.gguf", control_vector_bytes(prompt))
        if format == "kobold":
            return file_download(f"{stem}.zip", kobold_bytes(prompt))
        return file_download(
            f"{stem}-peft.zip", zipped({f"{stem}/{file}": data for file, data in peft_files(prompt).items()})
        )

    @app.get("/ui/evaluation")
    def evaluation(id: str, format: Literal["csv", "svg"]) -> Response:
        require_admin("see that table")
        board = next((job.result for job in shared.jobs.all() if isinstance(job, EvaluationJob) and job.id == id), None)
        if board is None:
            raise NotFoundError("That table is no longer kept. Evaluate them again.")
        data = csv_file(board.as_csv()) if format == "csv" else as_file([scoreboard_chart(board)])
        return file_download(f"runs.{format}", data)

    @app.get("/ui/character")
    def character(id: str) -> Response:
        found = shared.characters.get(id)
        return file_download(f"{safe_file_name(found.name)}.json", shared.characters.as_file(found))

    @app.get("/ui/character-picture")
    def picture(id: str) -> Response:
        cached = {"Cache-Control": "private, max-age=31536000"}  # its address changes with it
        return Response(base64.b64decode(shared.characters.get(id).picture), headers=cached, media_type="image/webp")

    @app.get("/ui/example")
    def example() -> Response:
        return file_download(EXAMPLE_FILE, bundled(EXAMPLE_FILE))


def download_headers(name: str) -> dict[str, str]:
    disposition = f"attachment; filename*=UTF-8''{quote(name, safe='')}"
    return {"Content-Disposition": disposition, "Content-Type": "application/octet-stream"}


def file_download(name: str, data: bytes) -> Response:
    return Response(data, headers=download_headers(name))
