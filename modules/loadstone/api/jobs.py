"""Long work: starting it, following it and cancelling it. For administrators."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

import anyio
from fastapi import APIRouter, Depends, Request
from pydantic import BaseModel, ConfigDict, Field, RootModel

from loadstone.api.bodies import described, read_body
from loadstone.errors import NotFoundError
from loadstone.lab.corpus import Corpus
from loadstone.lab.evaluation import Subject
from loadstone.lab.options import WINDOWING, parse_options
from loadstone.lab.windows import Windowing
from loadstone.people import require_admin
from loadstone.shared import SharedState
from loadstone.tasks import Task
from loadstone.training.data_files import read_dataset

_MOST_KEPT = 100


@dataclass(frozen=True)
class _Job:
    task: Task
    result: Callable[[], object] = lambda: None


class _Order(BaseModel):
    model_config = ConfigDict(extra="forbid")


class DownloadJob(_Order):
    kind: Literal["download"]
    repository: str
    file: str | None = None

    def start(self, shared: SharedState) -> _Job:
        downloads, names = shared.downloads, list[str]()
        return _Job(downloads.start(self.repository, self.file, then=names.append), lambda: {"model": names[0]})


class TrainJob(_Order):
    kind: Literal["train"]
    name: str
    model: str
    data: Annotated[str, Field(description="Examples as JSONL, or plain text.")] = ""
    system_prompt: str = ""
    options: dict[str, Any] = {}

    def start(self, shared: SharedState) -> _Job:
        data = read_dataset("data", self.data.encode(), replies=not self.system_prompt) if self.data else None
        run, task = shared.training.start(
            self.name, self.model, data, self.system_prompt, self.options, in_background=True
        )
        return _Job(task, lambda: {"soft_prompt": run.saved_as, "outcome": run.outcome})


class _LabJob(_Order):
    model: str
    text: Annotated[str, Field(description="By default, the model writes it.")] = ""
    options: dict[str, Any] = {}

    def start(self, shared: SharedState) -> _Job:
        results, corpus = list[object](), Corpus("the request's text", (self.text,)) if self.text else Corpus()
        title = f"{self.verb()} {shared.catalog.get(self.model).name}"
        return _Job(
            shared.lab.start(title, lambda task, _: results.append(self.run(shared, corpus, task))), lambda: results[0]
        )

    @abstractmethod
    def verb(self) -> str: ...

    @abstractmethod
    def run(self, shared: SharedState, corpus: Corpus, task: Task) -> object: ...


class QuantizeJob(_LabJob):
    kind: Literal["quantize"]
    method: Literal["gguf", "gptq", "awq", "8bit", "4bit"]

    def verb(self) -> str:
        return "Quantizing"

    def run(self, shared: SharedState, corpus: Corpus, task: Task) -> object:
        quantizer = shared.lab.quantizer
        made = quantizer.make(quantizer.order(self.model, self.method, self.options, task, corpus))
        return {"model": made.entry.name, "record": made.record}


class CalibrateJob(_LabJob):
    kind: Literal["calibrate"]

    def verb(self) -> str:
        return "Calibrating"

    def run(self, shared: SharedState, corpus: Corpus, task: Task) -> object:
        return asdict(shared.lab.calibrations.run(self.model, corpus, self.options, task))


class MeasureJob(_LabJob):
    kind: Literal["measure"]
    loader: str | None = None
    soft_prompt: str = ""
    reference: str | None = None

    def verb(self) -> str:
        return "Measuring"

    def run(self, shared: SharedState, corpus: Corpus, task: Task) -> object:
        how, reference = Windowing(**parse_options("Measuring", WINDOWING, self.options)), self.reference
        text = shared.lab.texts.to_measure(reference or self.model, corpus, how, task)
        subjects = [Subject(self.model, self.loader, self.soft_prompt)]
        results = shared.lab.evaluation.run(subjects, Subject(reference) if reference else None, text, task)
        return {"measurements": [*map(asdict, results)]}


class JobBody(
    RootModel[Annotated[DownloadJob | TrainJob | QuantizeJob | CalibrateJob | MeasureJob, Field(discriminator="kind")]]
):
    pass


async def _administrator() -> None:
    require_admin("see or start jobs")


def job_routes(shared: SharedState) -> APIRouter:
    router = APIRouter(prefix="/v1/internal/jobs", tags=["Jobs"], dependencies=[Depends(_administrator)])
    started: dict[str, _Job] = {}

    def known() -> dict[str, _Job]:
        latest = (
            shared.models.task,
            shared.downloads.task,
            shared.lab.task,
            shared.training.latest and shared.training.latest[1],
        )
        return {task.id: _Job(task) for task in latest if task} | started

    def find(job_id: str) -> _Job:
        if (job := known().get(job_id)) is None:
            raise NotFoundError(f"There is no job {job_id}. Jobs are forgotten when Loadstone stops.")
        return job

    @router.get("")
    async def list_jobs() -> dict[str, Any]:
        """Those started here, and the latest load, download, training and lab job."""
        return {"object": "list", "data": [*map(_listed, known().values())]}

    @router.post("", status_code=202, **described(JobBody))
    async def start_job(request: Request) -> dict[str, Any]:
        """It answers at once. `options` are the command's flags, with underscores."""
        order = (await read_body(JobBody, request, shared.settings.limits)).root
        job = await anyio.to_thread.run_sync(order.start, shared)
        started[job.task.id] = job
        for old in [key for key, one in started.items() if not one.task.running][:-_MOST_KEPT]:
            del started[old]
        return _listed(job)

    @router.get("/{job_id}")
    async def follow_job(job_id: str) -> dict[str, Any]:
        """`state` is running, done, failed or cancelled. `detail` is its progress, or its error."""
        return _listed(find(job_id))

    @router.delete("/{job_id}")
    async def cancel_job(job_id: str) -> dict[str, Any]:
        """It answers when the job has cleared up, or after 10 seconds."""
        (job := find(job_id)).task.cancel()
        await anyio.to_thread.run_sync(job.task.ended.wait, 10)
        return _listed(job)

    return router


def _listed(job: _Job) -> dict[str, Any]:
    task, is_done = job.task, job.task.state == "done"
    progress = {"detail": "", "fraction": 1.0} if is_done else {"detail": task.detail, "fraction": task.fraction}
    return {
        "id": task.id,
        "title": task.title,
        "state": task.state,
        **progress,
        "result": job.result() if is_done else None,
    }
