"""`loadstone softprompt train`, `resume` and `evaluate`."""

import argparse
import shlex
import signal
import sys
import textwrap
from contextlib import suppress

from loadstone.cli.common import follow, harmless, shown_task
from loadstone.errors import BadFileError, LoadstoneError
from loadstone.files import read_bytes, read_text, writing_to
from loadstone.lab.charts import as_file
from loadstone.lab.plots import scoreboard_chart
from loadstone.shared import SharedState
from loadstone.tasks import Task
from loadstone.training.data_files import bundled_example, read_dataset
from loadstone.training.document.text import Document, read_text_document
from loadstone.training.examples import Dataset
from loadstone.training.options import TRAINING_OPTIONS
from loadstone.training.recall_table import RecallTable
from loadstone.training.runs import Run
from loadstone.training.saved_chats import read_chats
from loadstone.training.sweeps import plan_sweep, start_sweep, stop_sweep

Flags = argparse.Namespace

_PREVIEWED = 3


def train(shared: SharedState, flags: Flags) -> None:
    if not flags.name.strip():
        raise LoadstoneError("Give it a name, right after the action: loadstone softprompt train NAME --example")
    system_prompt, options = _system_prompt(flags), _options(flags)
    data = _source(shared, flags, replies=not system_prompt)
    if data:
        _preview(data)
    if system_prompt:
        say(f"The system prompt has {len(system_prompt.split()):,} words.")
    if len(names := plan_sweep(flags.name, options)) > 1:
        say(f"A sweep of {len(names)} runs: {', '.join(names)}.")
    if not flags.preview:
        model = flags.model or last_model(shared)
        started = start_sweep(shared.training, shared.jobs, flags.name, model, data, system_prompt, options)
        (_watch_sweep if len(started) > 1 else _watch)(shared, started)


def resume(shared: SharedState, flags: Flags) -> None:
    _watch(shared, [shared.training.resume(flags.name, _options(flags))])


def evaluate(shared: SharedState, flags: Flags) -> None:
    if flags.plot and flags.plot.suffix.lower() != ".svg":
        raise LoadstoneError(f"The plot is an SVG file, and {flags.plot.name} is not named like one. End it in .svg.")
    data = read_dataset(flags.data.name, read_bytes(flags.data)) if flags.data else None
    with shown_task("Evaluating") as task:
        board = shared.evaluator.evaluate(flags.names, flags.model or "", data, _system_prompt(flags), task)
    if flags.csv:
        print(harmless(board.as_csv()), end="")
        print(*map(harmless, board.notes), sep="\n", file=sys.stderr)
    else:
        say(str(board))
    if flags.plot:
        with writing_to(flags.plot, "--plot"):
            flags.plot.write_bytes(as_file([scoreboard_chart(board)]))


def last_model(shared: SharedState) -> str:
    usable = [entry.name for entry in shared.catalog.scan() if entry.is_local_and_usable]
    last = shared.models.remembered.last_model
    if last not in usable and len(usable) != 1:
        raise LoadstoneError("Choose a model with --model NAME. `loadstone download` fetches one.")
    return last if last and last in usable else usable[0]


def say(*lines: str) -> None:
    for line in filter(None, lines):
        print(harmless(line), flush=True)


def _system_prompt(flags: Flags) -> str:
    text = read_text(flags.system_prompt_file) if flags.system_prompt_file else flags.system_prompt
    if text is not None and not text.strip():
        raise BadFileError("The system prompt is empty. Write the instruction or the character, or leave it out.")
    return text or ""


def _source(shared: SharedState, flags: Flags, *, replies: bool) -> Dataset | Document | None:
    if not replies and (flags.document or flags.chats is not None):
        other = "a document" if flags.document else "saved chats"
        raise LoadstoneError(f"Learn from {other} or from a system prompt, not from both.")
    if flags.document:
        return read_text_document(flags.document.name, read_bytes(flags.document), shared.settings.limits)
    if flags.data:
        return read_dataset(flags.data.name, read_bytes(flags.data), replies=replies)
    if flags.example:
        return bundled_example(replies=replies)
    if flags.chats is not None:
        return read_chats(shared.chats.store, flags.chats)
    if replies:
        raise LoadstoneError(
            "There is nothing to learn from. Give --data, --example, --chats, --document or --system-prompt."
        )
    return None


def _options(flags: Flags) -> dict[str, object]:
    """`resume` has flags for only some of them."""
    return {option.name: getattr(flags, option.name, None) for option in TRAINING_OPTIONS}


def _preview(data: Dataset | Document) -> None:
    say(data.summary, *data.notes)
    if isinstance(data, Document):
        say(*(f"  {_shortened(statement.text)}" for statement in data.statements[:_PREVIEWED]))
        return
    for example in data.examples[:_PREVIEWED]:
        parts = [(str(turn.role), turn.content) for turn in example.turns] or [("text", example.text)]
        say(f"  {example.where}", *(f"    {role}: {_shortened(text)}" for role, text in parts))


def _shortened(text: str) -> str:
    return textwrap.shorten(text, 200) or text[:200]


def _watch(shared: SharedState, started: list[tuple[Run, Task]]) -> None:
    ((run, task),) = started
    _follow_all(started)
    say(*run.notes, run.route and f"Trained with {run.route}.")
    for question, without, reply in zip(run.questions, run.replies_without, run.replies, strict=False):
        say(f"\n{question}\n  Without: {without}\n  With:    {reply}")
    if table := RecallTable.of(run):
        say(f"\n{table}")
    say(f"\n{run.outcome}".rstrip(), _saved(shared, run), _how_to_resume(run))
    _exit_unless_done([task])


def _watch_sweep(shared: SharedState, started: list[tuple[Run, Task]]) -> None:
    is_whole, runs = _follow_all(started), [run for run, _ in started]
    say(*dict.fromkeys(note for run in runs for note in run.notes))
    for run in runs:
        say(run.outcome and f"{run.name}: {run.outcome}", _how_to_resume(run))
    if is_whole:
        with shown_task("Evaluating") as task:
            say(f"\n{shared.evaluator.evaluate_sweep(runs, task)}")
    elif unbegun := [run.name for run in runs if not run.checks]:
        say(f"Not trained: {', '.join(unbegun)}.")
    _exit_unless_done([task for _, task in started])


def _follow_all(started: list[tuple[Run, Task]]) -> bool:
    """Whether they came to their end without being stopped."""
    with suppress(ValueError):  # only the main thread may
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for number, (run, task) in enumerate(started, 1):
            say(f"Run {number} of {len(started)}: {run.name}" if len(started) > 1 else "")
            follow(task)
    except KeyboardInterrupt:
        stop_sweep(started)
        return False
    return True


def _saved(shared: SharedState, run: Run) -> str:
    if not run.saved_as:
        return ""
    if run.kind != "lora":
        return f"Saved as {run.saved_as}, in {shared.soft_prompts.folder}."
    flags = f"--model {shlex.quote(run.model)} --lora {shlex.quote(run.saved_as)}"
    return f"Saved as {run.saved_as}, in {shared.settings.lora_dir}. To use it: loadstone {flags}"


def _how_to_resume(run: Run) -> str:
    if run.state != "unfinished" or not run.checks:
        return ""
    return f"Stopped after step {len(run.losses)}. To go on: loadstone softprompt resume {shlex.quote(run.name)}"


def _exit_unless_done(tasks: list[Task]) -> None:
    if states := {task.state for task in tasks} - {"done"}:
        raise SystemExit(130 if "cancelled" in states else 1)  # the tasks have logged why
