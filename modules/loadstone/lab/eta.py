"""Progress with the time that is left."""

import time

from loadstone.tasks import Report
from loadstone.units import format_seconds

_FIRST_GUESS_SECONDS = 2


def with_time_left(report: Report, what: str) -> Report:
    """For one stage of a job, whose steps cost about the same."""
    started = time.monotonic()

    def paced(_: str, fraction: float | None) -> None:
        taken = time.monotonic() - started
        if fraction and taken > _FIRST_GUESS_SECONDS:
            report(f"{what}: about {format_seconds(max(1, taken * (1 - fraction) / fraction))} left", fraction)
        else:
            report(what, fraction)

    return paced
