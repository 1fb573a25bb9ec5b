"""The job registry: turns, cancelling, results and bounds."""

import threading

import pytest

from loadstone.errors import BusyError, LoadstoneError
from loadstone.jobs import MOST_ENDED, MOST_UNFINISHED, Job, Jobs
from loadstone.lab.jobs import LabJob
from loadstone.models.downloads import DownloadJob
from loadstone.people import Person, acting, acting_as
from loadstone.tasks import Task


@pytest.fixture
def jobs():
    registry = Jobs()
    yield registry
    registry.close()


def submit(jobs, job, work):
    jobs.submit(job, work)
    return job


def until_cancelled(task):
    task.cancelled.wait()
    task.raise_if_cancelled()


def fail(_):
    raise LoadstoneError("It broke.")


def ended(job):
    assert job.ended.wait(30)
    return job


def test_jobs_of_a_queue_run_in_order_however_the_one_before_ends(jobs):
    first = submit(jobs, LabJob("First"), until_cancelled)
    second = submit(jobs, LabJob("Second"), fail)
    third = submit(jobs, LabJob("Third"), lambda _: (first.state, second.state))
    assert [(job.state, job.waiting) for job in jobs.all()] == [("running", False), *[("running", True)] * 2]
    assert "after “Second”" in third.detail
    first.cancel()
    assert ended(third).result == ("cancelled", "failed")
    assert (third.state, third.detail, second.detail) == ("done", "", "It broke.")


def test_other_queues_and_jobs_with_no_queue_do_not_wait(jobs):
    submit(jobs, LabJob("Long"), until_cancelled)
    submit(jobs, Job("Long"), until_cancelled)
    for job in (DownloadJob("org/a", None), Job("Short")):
        assert ended(submit(jobs, job, lambda _: "made")).result == "made"


def test_a_cancelled_job_never_begins_and_lets_no_other_jump_the_queue(jobs):
    first = submit(jobs, LabJob("First"), until_cancelled)
    second = submit(jobs, LabJob("Second"), fail)
    third = submit(jobs, LabJob("Third"), lambda _: first.state)
    passed_on = threading.Event()
    third.report = lambda detail: "First" in detail and passed_on.set()
    jobs.cancel(second.id)
    assert (ended(second).state, second.has_begun) == ("cancelled", False)
    assert passed_on.wait(30)
    first.cancel()
    assert ended(third).result == "cancelled"


def test_closing_gives_no_waiting_job_its_turn(jobs):
    submit(jobs, LabJob("First"), until_cancelled)
    submit(jobs, LabJob("Second"), fail)
    jobs.close()
    assert [job.state for job in jobs.all()] == ["cancelled", "cancelled"]


def test_a_job_that_waited_acts_for_the_person_who_submitted_it(jobs):
    first = submit(jobs, LabJob("First"), until_cancelled)
    with acting_as(Person("ada", is_admin=True)):
        second = submit(jobs, LabJob("Second"), lambda _: acting().name)
    first.cancel()
    assert ended(second).result == "ada"


def test_a_full_queue_refuses_until_a_job_leaves(jobs):
    queued = [submit(jobs, LabJob("Long"), until_cancelled) for _ in range(MOST_UNFINISHED)]
    with pytest.raises(BusyError, match="running or waiting already"):
        submit(jobs, LabJob("One more"), fail)
    queued[-1].stop()
    assert submit(jobs, LabJob("One more"), fail).waiting


def test_the_history_drops_the_oldest_ended_jobs_and_no_running_one(jobs):
    running = submit(jobs, LabJob("Long"), until_cancelled)
    for number in range(MOST_ENDED + 3):
        jobs.run(Job(str(number)), lambda _: None)
    assert jobs.all()[0] is running
    assert [job.title for job in jobs.all()[1:]] == [str(number) for number in range(2, MOST_ENDED + 3)]


def test_an_outcome_stays_recent_until_another_job_of_its_class_is_submitted(jobs):
    first = submit(jobs, LabJob("First"), until_cancelled)
    second = submit(jobs, LabJob("Second"), until_cancelled)
    first.stop()
    submit(jobs, DownloadJob("org/a", None), fail)
    assert jobs.recent(LabJob) == [first, second]
    third = submit(jobs, LabJob("Third"), fail)
    assert jobs.recent(LabJob) == [second, third]


def test_a_stage_of_a_task_reports_to_it_and_is_cancelled_with_it(jobs):
    parent = Task("Fetching")
    stage = DownloadJob("org/a", None, parent)

    def work(task):
        task.report("Half", 0.5)
        parent.cancel()
        task.raise_if_cancelled()

    with pytest.raises(LoadstoneError, match="cancelled"):
        jobs.run(stage, work)
    assert (parent.detail, parent.fraction, stage.state) == ("Half", 0.5, "cancelled")
