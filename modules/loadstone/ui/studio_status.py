"""What changes by itself in the Soft prompts tab."""

from collections.abc import Callable

from loadstone.lab.plots import scoreboard_chart
from loadstone.shared import SharedState
from loadstone.tasks import Task
from loadstone.training.evaluation import EvaluationJob
from loadstone.training.launcher import TrainingJob
from loadstone.training.recall_table import RecallTable
from loadstone.training.scoreboard import LEGEND
from loadstone.ui.fragments import fragment
from loadstone.ui.loss_plot import loss_plot


def studio_html(shared: SharedState, is_shown: Callable[[Task], bool]) -> dict[str, str]:
    """HTML by element id."""
    trainings = [job for job in shared.jobs.recent(TrainingJob) if is_shown(job)]
    evaluations = [job for job in shared.jobs.recent(EvaluationJob) if is_shown(job)]
    return _runs(shared, trainings) | {"evaluation": _evaluations(evaluations)}


def _runs(shared: SharedState, jobs: list[TrainingJob]) -> dict[str, str]:
    """The latest run in full, under the jobs that wait or have failed. Then the earlier runs."""
    training = shared.training
    waiting = [job for job in jobs if job.waiting]
    begun = [job for job in jobs if job.has_begun]
    stored = [run for run in training.runs.all() if all(run.id != job.run.id for job in waiting)]
    latest = begun[-1] if begun else None
    run = latest.run if latest else next(iter(stored), None)
    others = [other for other in stored if run and other.id != run.id]
    return {
        "runs": fragment(
            "training.runs",
            run=run,
            job=latest,
            waiting=waiting,
            failed=[job for job in begun[:-1] if job.state == "failed" and not job.run.error],
            is_in_library=run and training.is_in_library(run),
            lines=run and loss_plot(run),
            recall=RecallTable.of(run),
        ),
        "earlier-runs": fragment(
            "training.earlier",
            runs=others,
            loras={other.id for other in others if other.kind == "lora" and training.is_in_library(other)},
            recalls={other.id: table for other in others if (table := RecallTable.of(other))},
        ),
    }


def _evaluations(jobs: list[EvaluationJob]) -> str:
    done = next((job for job in reversed(jobs) if job.result), None)
    chart = scoreboard_chart(done.result) if done and done.result else None
    return fragment("evaluation.results", jobs=jobs, done=done, chart=chart, legend=LEGEND)
