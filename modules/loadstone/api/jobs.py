"""Long work: starting it, following it and cancelling it. For administrators."""

from dataclasses import asdict
from typing import Annotated, Any, Literal

import anyio
from fastapi import APIRouter, Depends, Request
from pydantic import BaseModel, ConfigDict, Field, RootModel

from loadstone.api.bodies import described, read_body
from loadstone.errors import NotFoundError
from loadstone.jobs import Job
from loadstone.lab.corpus import Corpus
from loadstone.lab.evaluation import Subject
from loadstone.lab.options import LabOptions
from loadstone.lab.quantizing import QuantizedCopy
from loadstone.lab.windows import Windowing
from loadstone.options import described_as, options_of
from loadstone.people import require_admin
from loadstone.shared import SharedState
from loadstone.tasks import Task
from loadstone.training.data_files import read_dataset
from loadstone.training.options import TRAINING_OPTIONS
from loadstone.training.runs import Run


class _JobBody(BaseModel):
    model_config = ConfigDict(extra="forbid")


class DownloadJob(_JobBody):
    kind: Literal["download"]
    repository: str
    file: str | None = None

    def start(self, shared: SharedState) -> Task:
        return shared.downloads.start(self.repository, self.file)


class TrainJob(_JobBody):
    kind: Literal["train"]
    name: str
    model: str
    data: Annotated[str, Field(description="Examples as JSONL, or plain text.")] = ""
    system_prompt: str = ""
    options: Annotated[dict[str, Any], described_as(TRAINING_OPTIONS)] = {}

    def start(self, shared: SharedState) -> Task:
        data = read_dataset("data", self.data.encode(), replies=not self.system_prompt) if self.data else None
        _, job = shared.training.start(
            self.name, self.model, data, self.system_prompt, self.options, in_background=True
        )
        return job


class _LabJobBody(_JobBody):
    model: str
    text: Annotated[str, Field(description="By default, the model writes it.")] = ""
    options: Annotated[dict[str, Any], described_as(options_of(LabOptions))] = {}

    @property
    def corpus(self) -> Corpus:
        return Corpus("the request's text", (self.text,)) if self.text else Corpus()


class QuantizeJob(_LabJobBody):
    kind: Literal["quantize"]
    method: Literal["gguf", "gptq", "awq", "8bit", "4bit"]

    def start(self, shared: SharedState) -> Task:
        return shared.lab.start_quantizing(shared.catalog.get(self.model).name, self.method, self.options, self.corpus)


class CalibrateJob(_LabJobBody):
    kind: Literal["calibrate"]

    def start(self, shared: SharedState) -> Task:
        return shared.lab.start_calibrating(shared.catalog.get(self.model).name, self.options, self.corpus)


class MeasureJob(_LabJobBody):
    kind: Literal["measure"]
    loader: str | None = None
    soft_prompt: str = ""
    reference: str | None = None

    def start(self, shared: SharedState) -> Task:
        subject = Subject(shared.catalog.get(self.model).name, self.loader, self.soft_prompt)
        return shared.lab.start_measuring([subject], self.reference, self.corpus, Windowing.of(self.options))


class JobBody(
    RootModel[Annotated[DownloadJob | TrainJob | QuantizeJob | CalibrateJob | MeasureJob, Field(discriminator="kind")]]
):
    pass


async def _administrator() -> None:
    require_admin("see or start jobs")


def job_routes(shared: SharedState) -> APIRouter:
    router = APIRouter(prefix="/v1/internal/jobs", tags=["Jobs"], dependencies=[Depends(_administrator)])

    def known() -> list[Task]:
        load = shared.models.task
        return [load, *shared.jobs.all()] if load else [*shared.jobs.all()]

    def find(job_id: str) -> Task:
        for task in known():
            if task.id == job_id:
                return task
        raise NotFoundError(f"There is no job {job_id}. Jobs are forgotten when Loadstone stops.")

    @router.get("")
    async def list_jobs() -> dict[str, Any]:
        """The latest model load, then the jobs that were started here or in the page, oldest first."""
        return {"object": "list", "data": [_listed(task) for task in known()]}

    @router.post("", status_code=202, **described(JobBody))
    async def start_job(request: Request) -> dict[str, Any]:
        """It answers at once. `options` are the command's flags, with underscores."""
        body = (await read_body(JobBody, request, shared.settings.limits)).root
        return _listed(await anyio.to_thread.run_sync(body.start, shared))

    @router.get("/{job_id}")
    async def follow_job(job_id: str) -> dict[str, Any]:
        """`state` is running, done, failed or cancelled. `detail` is its progress, or its error.

        Until its turn comes, a job is running and `waiting` is true.
        """
        return _listed(find(job_id))

    @router.delete("/{job_id}")
    async def cancel_job(job_id: str) -> dict[str, Any]:
        """It answers when the job has cleared up, or after 10 seconds."""
        task = find(job_id)
        await anyio.to_thread.run_sync(task.stop)
        return _listed(task)

    return router


def _listed(task: Task) -> dict[str, Any]:
    state = task.state  # read once, as the job's thread may change it
    is_done = state == "done"
    return {
        "id": task.id,
        "title": task.title,
        "state": state,
        "waiting": isinstance(task, Job) and task.waiting,
        "detail": "" if is_done else task.detail,
        "fraction": 1.0 if is_done else task.fraction,
        "result": _result(task) if is_done and isinstance(task, Job) else None,
    }


def _result(job: Job[Any]) -> dict[str, Any] | None:
    match job.result:
        case str() as model:
            return {"model": model}
        case Run() as run:
            return {"soft_prompt": run.saved_as, "outcome": run.outcome}
        case QuantizedCopy() as copy:
            return {"model": copy.entry.name, "record": copy.record}
        case [*measurements]:
            return {"measurements": [asdict(one) for one in measurements]}
        case None:
            return None
        case other:
            return asdict(other)
