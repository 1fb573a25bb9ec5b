"""Where the lines and ticks of a run's plot go. The template draws them."""

import math
import statistics
from dataclasses import dataclass

from loadstone.training.runs import Run
from loadstone.units import round_step

_MOST_POINTS = 150
Point = tuple[float, float]  # in hundredths of the plot, from its top left


@dataclass(frozen=True)
class LossPlot:
    training: list[Point]
    held_out: list[Point]
    best: Point
    without: float
    steps: list[tuple[float, str]]
    losses: list[tuple[float, str]]


def loss_plot(run: Run) -> LossPlot | None:
    losses, checks, best = list(run.losses), list(run.checks), run.best
    if best is None or run.loss_without is None:
        return None
    span = max(1, math.ceil(run.steps / _MOST_POINTS))
    parts = [losses[start : start + span] for start in range(0, len(losses), span)]
    means = [(index * span + len(part), statistics.fmean(part)) for index, part in enumerate(parts)]
    highest = max(run.loss_without, *(loss for _, loss in (*means, *checks)), 1e-6)
    tick = round_step(highest / 5)
    top = math.ceil(highest / tick) * tick

    def place(step: float, loss: float) -> Point:
        return round(100 * step / run.steps, 2), round(100 - 100 * loss / top, 2)

    return LossPlot(
        training=[place(*point) for point in means],
        held_out=[place(*point) for point in checks],
        best=place(*best),
        without=place(0, run.loss_without)[1],
        steps=[
            (place(step, 0)[0], f"{step:,}") for step in range(0, run.steps + 1, math.ceil(round_step(run.steps / 6)))
        ],
        losses=[(place(0, index * tick)[1], f"{index * tick:g}") for index in range(round(top / tick) + 1)],
    )
