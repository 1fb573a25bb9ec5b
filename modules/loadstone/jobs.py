"""The registry of long jobs: downloads, training and the lab. Each waits its turn, and its result is kept a while."""

import threading
import time
from collections.abc import Callable
from typing import Any, ClassVar, Generic, Literal, TypeVar

from loadstone.errors import BusyError
from loadstone.tasks import CLEAN_UP_SECONDS, Task

MOST_UNFINISHED, MOST_ENDED = 16, 100  # in each queue, and in all

Result = TypeVar("Result")


class Job(Task, Generic[Result]):
    """A task that has a result. Its state is `running` from when it is submitted, also while it waits."""

    # Jobs of one queue take turns. Those with none start at once.
    queue: ClassVar[Literal["network", "machine"] | None] = None

    def __init__(self, title: str, key: object = None, parent: Task | None = None) -> None:
        """Of the jobs that have one class and one `key`, only one may be unfinished."""
        super().__init__(title, parent)
        self.key = key
        self.has_begun = False
        self.is_superseded = False  # it had ended when a later job of its class was submitted
        self.result: Result | None = None

    @property
    def waiting(self) -> bool:
        return self.running and not self.has_begun


SomeJob = TypeVar("SomeJob", bound=Job[Any])


class Jobs:
    def __init__(self) -> None:
        self._jobs: tuple[Job[Any], ...] = ()  # oldest first. It is replaced whole, so only writers take the lock
        self._lock = threading.Lock()

    def submit(self, job: Job[Result], work: Callable[[Task], Result]) -> None:
        """Do `work` on a thread of its own, when the job's turn comes."""
        ahead = self._admit(job)
        job.start(lambda _: _work_in_turn(job, ahead, work))

    def run(self, job: Job[Result], work: Callable[[Task], Result]) -> Result:
        """Do `work` on this thread, when the job's turn comes. Errors pass on to the caller."""
        ahead = self._admit(job)
        with job.recording():
            return _work_in_turn(job, ahead, work)

    def all(self) -> tuple[Job[Any], ...]:
        return self._jobs

    def recent(self, kind: type[SomeJob]) -> list[SomeJob]:
        """The unfinished jobs of a class, and those that have ended since the last of that class was submitted."""
        return [job for job in self._jobs if isinstance(job, kind) and not job.is_superseded]

    def cancel(self, job_id: str) -> None:
        """An unknown id is passed over: a page may be older than this process."""
        for job in self._jobs:
            if job.id == job_id:
                job.cancel()

    def close(self) -> None:
        jobs = self._jobs
        for job in reversed(jobs):  # the last first, so that none gets its turn
            job.cancel()
        deadline = time.monotonic() + CLEAN_UP_SECONDS
        for job in jobs:
            job.ended.wait(max(0, deadline - time.monotonic()))

    def _admit(self, job: Job[Any]) -> list[Job[Any]]:
        """Register a job, and return those that it must wait for."""
        with self._lock:
            same_queue = [other for other in self._jobs if other.running and other.queue == job.queue]
            for other in same_queue:
                if job.key is not None and (type(other), other.key) == (type(job), job.key):
                    raise BusyError(f"{other.title} is not finished. Wait for it, or cancel it.")
            if len(same_queue) >= MOST_UNFINISHED:
                raise BusyError(f"{len(same_queue)} jobs are running or waiting already. Wait for one, or cancel one.")

            ahead = same_queue if job.queue else []
            job.has_begun = not ahead
            if ahead:
                _report_waiting(job, ahead)

            ended = [other for other in self._jobs if not other.running]
            for other in ended:
                if type(other) is type(job):
                    other.is_superseded = True
            forgotten = ended[:-MOST_ENDED]
            self._jobs = (*(other for other in self._jobs if other not in forgotten), job)
            return ahead


def _work_in_turn(job: Job[Result], ahead: list[Job[Any]], work: Callable[[Task], Result]) -> Result:
    while ahead := [other for other in ahead if other.running]:
        job.raise_if_cancelled()
        _report_waiting(job, ahead)
        ahead[-1].ended.wait(0.1)
    job.raise_if_cancelled()
    job.report("")
    job.has_begun = True
    job.result = result = work(job)
    return result


def _report_waiting(job: Job[Any], ahead: list[Job[Any]]) -> None:
    job.report(f"Waiting for its turn, after “{ahead[-1].title}”")
