"""Sweeps: options that are given lists, and a run for each combination of their values."""

import math
from collections.abc import Mapping
from itertools import product
from typing import Any

from loadstone.errors import BusyError, LoadstoneError
from loadstone.files import safe_file_name
from loadstone.jobs import MOST_UNFINISHED, Jobs
from loadstone.options import Option, parse_values
from loadstone.tasks import Task
from loadstone.training.document.text import Document
from loadstone.training.examples import Dataset
from loadstone.training.launcher import Training, TrainingJob
from loadstone.training.options import TRAINING_OPTIONS, TrainingOptions, options_for
from loadstone.training.runs import Run

MOST_RUNS = MOST_UNFINISHED  # they all wait in one queue
_MOST_COMBINATIONS = 4096  # before those that differ only in an option of another kind are merged


def can_vary(option: Option) -> bool:
    return bool(option.bounds or option.choices)


def plan_sweep(name: str, given: Mapping[str, object]) -> dict[str, dict[str, Any]]:
    """Each run's options, by its name, which tells what sets it apart. With no list, that is one run called `name`."""
    lists = _lists(given)
    varied = [option for option, values in lists.items() if len(values) > 1]
    if not varied:
        return {name: {option: values[0] for option, values in lists.items()}}
    if not name.strip():
        raise LoadstoneError("Give the sweep a name. Those of its runs start with it.")
    if (count := math.prod(map(len, lists.values()))) > _MOST_COMBINATIONS:
        raise _too_many(count)
    # The seed would otherwise choose what is held out too, and the runs could not be compared.
    lists.setdefault("split_seed", lists.get("seed", [TrainingOptions.seed])[:1])
    kinds, runs = lists.get("kind", []), {}
    for values in product(*lists.values()):
        options = dict(zip(lists, values, strict=True))
        # An option that suits none of the kinds stays, and is refused.
        unused = {option for kind in kinds for option in _options_of(kind) - _options_of(options["kind"])}
        options = {option: value for option, value in options.items() if option not in unused}
        marks = [_mark(option, options[option]) for option in varied if option in options]
        runs["-".join([name.strip(), *marks])] = options
    if len(runs) > MOST_RUNS:
        raise _too_many(len(runs))
    if len({*map(safe_file_name, runs)}) < len(runs):
        raise LoadstoneError("The runs' names would be too long for files. Give the sweep a shorter name.")
    return runs


def start_sweep(
    training: Training,
    jobs: Jobs,
    name: str,
    model: str,
    data: Dataset | Document | None,
    system_prompt: str,
    given: Mapping[str, object],
    *,
    in_background: bool = False,
) -> list[tuple[Run, Task]]:
    """Queue all of its runs or, if one of them is refused, none."""
    runs = plan_sweep(name, given)
    if len(runs) > 1:
        for own_name, options in runs.items():
            try:
                training.check(own_name, model, data, system_prompt, options)
            except LoadstoneError as error:
                raise type(error)(f"No run was started, as {own_name} cannot be. {error}") from None
        if (ahead := sum(job.running and job.queue == TrainingJob.queue for job in jobs.all())) + len(runs) > MOST_RUNS:
            raise BusyError(
                f"The queue takes {MOST_RUNS} jobs and has {ahead}, so these {len(runs)} runs do not fit. "
                "Wait for some, or cancel them."
            )
    started: list[tuple[Run, Task]] = []
    try:
        for own_name, options in runs.items():
            started.append(training.start(own_name, model, data, system_prompt, options, in_background=in_background))
    except BaseException:
        stop_sweep(started)
        raise
    return started


def stop_sweep(started: list[tuple[Run, Task]]) -> None:
    """Returns when the run that was being trained has saved what it has learnt."""
    for _, task in reversed(started):  # the last first, so that none gets its turn
        task.cancel()
    for _, task in started:
        task.stop()


def _lists(given: Mapping[str, object]) -> dict[str, list[Any]]:
    """The checked values of each option that is set, without repeats. The kind comes first."""
    parse_values(TRAINING_OPTIONS, dict.fromkeys(given), "Training has no option")
    lists = {}
    for option in sorted(TRAINING_OPTIONS, key=lambda option: option.name != "kind"):
        if (value := given.get(option.name)) in (None, ""):
            continue
        values = value if can_vary(option) and isinstance(value, list | tuple | range) else [value]
        if not values:
            raise LoadstoneError(f"The list for {option.name} is empty. Give it a value, or leave it unset.")
        if len(values) > _MOST_COMBINATIONS:
            raise _too_many(len(values))
        lists[option.name] = [*dict.fromkeys(map(option.parse, values))]
    return lists


def _options_of(kind: str) -> frozenset[str]:
    return options_for(kind, "examples")  # the kinds differ in the same options, whatever they learn from


def _mark(option: str, value: object) -> str:
    if option == "kind":
        return str(value)
    return f"{option}-{value}" if isinstance(value, str) else f"{option}{str(value).removesuffix('.0')}"


def _too_many(count: int) -> LoadstoneError:
    return LoadstoneError(f"Those lists make {count:,} runs, and a sweep has at most {MOST_RUNS}. Shorten them.")
