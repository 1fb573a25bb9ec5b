"""What `loadstone softprompt` does."""

import argparse
import shlex
import signal
import textwrap
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from loadstone.cli.common import follow, harmless, shown_task
from loadstone.errors import BadFileError, LoadstoneError
from loadstone.files import read_bytes, read_text, write_new
from loadstone.shared import SharedState
from loadstone.softprompts.kobold import kobold_bytes
from loadstone.softprompts.mixing import Part
from loadstone.softprompts.peft import peft_files
from loadstone.tasks import Task
from loadstone.training.data_files import bundled_example, read_dataset
from loadstone.training.examples import Dataset
from loadstone.training.options import TRAINING_OPTIONS
from loadstone.training.runs import Run
from loadstone.training.saved_chats import read_chats
from loadstone.training.workbench import Comparison

Flags = argparse.Namespace

_PREVIEWED, _BAR = 3, 20


def _train(shared: SharedState, flags: Flags) -> None:
    system_prompt = read_text(flags.system_prompt_file) if flags.system_prompt_file else flags.system_prompt
    if system_prompt is not None and not system_prompt.strip():
        raise BadFileError("The system prompt is empty. Write the instruction or the character that is to be learnt.")
    data, replies = None, system_prompt is None
    if flags.data:
        data = read_dataset(flags.data.name, read_bytes(flags.data), replies=replies)
    elif flags.example:
        data = bundled_example(replies=replies)
    elif flags.chats is not None:
        if not replies:
            raise LoadstoneError("Learn from saved chats or from a system prompt, not from both.")
        data = read_chats(shared.chats.store, flags.chats)
    elif replies:
        raise LoadstoneError("There is nothing to learn from. Give --data, --example, --chats or --system-prompt.")
    if data:
        _preview(data)
    if system_prompt:
        _say(f"The system prompt has {len(system_prompt.split()):,} words.")
    if not flags.preview:
        model = flags.model or _last_model(shared)
        _watch(shared, *shared.training.start(flags.name, model, data, system_prompt or "", _options(flags)))


def _resume(shared: SharedState, flags: Flags) -> None:
    _watch(shared, *shared.training.resume(flags.name, _options(flags)))


def _list(shared: SharedState, _: Flags) -> None:
    for entry in (entries := shared.soft_prompts.entries()):
        if (prompt := entry.prompt) is None:
            _say(f"{entry.name}: {entry.problem}")
            continue
        facts = ["{} vectors, {} wide".format(*prompt.prompt_embeds.shape)]
        if prompt.title and prompt.title != entry.name:
            facts.append(prompt.title)
        if prompt.author:
            facts.append(f"by {prompt.author}")
        if prompt.base_models:
            facts.append(f"for {' or '.join(prompt.base_models)}")
        _say(f"{entry.name}: {', '.join(facts)}. {prompt.description}")
    if not entries:
        _say(f"There is no soft prompt in {shared.soft_prompts.folder}.")


def _inspect(shared: SharedState, flags: Flags) -> None:
    with shown_task("Inspecting") as task:
        found = shared.workbench.inspect(flags.name, _own_model(shared, flags), task)
    longest = max(vector.norm for vector in found.vectors) or 1
    _say(f"A token's norm is about {found.token_norm:.3g}. Each vector's norm, and its nearest tokens by cosine:")
    for number, vector in enumerate(found.vectors, 1):
        nearest = "  ".join(f"{token} {cosine:.2f}" for token, cosine in vector.nearest)
        _say(f"{number:4} {'#' * round(_BAR * vector.norm / longest):{_BAR}} {vector.norm:7.3g}  {nearest}")


def _compare(shared: SharedState, flags: Flags) -> None:
    data = read_dataset(flags.data.name, read_bytes(flags.data)) if flags.data else None
    result, part = Comparison(flags.message, flags.seed), Part(flags.name, flags.strength)
    with shown_task("Comparing") as task:
        shared.workbench.compare(part, _own_model(shared, flags), data, result, task)
    if result.question:
        _say(f"Without: {result.replies[0]}\nWith:    {result.replies[1]}")
    if losses := result.losses:
        without, with_prompt = losses.without / losses.tokens, losses.with_prompt / losses.tokens
        _say(f"Loss on {result.measured_on}: {without:.3f} without, {with_prompt:.3f} with.")
    _say(*result.notes)


def _move(shared: SharedState, flags: Flags) -> None:
    with shown_task("Moving") as task:
        move = shared.workbench.move(flags.name, _own_model(shared, flags), flags.to, flags.new_name, task)
    _say(f"Saved as {move.name}, by way of {move.shared_tokens:,} shared tokens.", move.outcome)
    _say(f"To train it further, add: --model {shlex.quote(flags.to)} --start-from {shlex.quote(move.name)}")


def _export(shared: SharedState, flags: Flags) -> None:
    prompt = shared.soft_prompts.get(flags.name)
    target: Path = flags.peft or flags.kobold
    files = (
        {target / name: data for name, data in peft_files(prompt).items()}
        if flags.peft
        else {target: kobold_bytes(prompt)}
    )
    try:
        if any(path.exists() for path in files) or not all(write_new(*file) for file in files.items()):
            raise LoadstoneError(f"{target} is in use, and nothing is written over. Choose another name.")
    except OSError as error:
        raise LoadstoneError(f"{target} cannot be written: {error.strerror}. Choose another place.") from None
    _say(f"Wrote {target}.")


def _watch(shared: SharedState, run: Run, task: Task) -> None:
    with suppress(ValueError):  # only the main thread may
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        follow(task)
    except KeyboardInterrupt:
        shared.training.stop()
    _say(*run.notes, run.route and f"Trained with {run.route}.")
    for question, without, reply in zip(run.questions, run.replies_without, run.replies, strict=False):
        _say(f"\n{question}\n  Without: {without}\n  With:    {reply}")
    _say(f"\n{run.outcome}".rstrip(), run.saved_as and f"Saved as {run.saved_as}, in {shared.soft_prompts.folder}.")
    if run.state == "unfinished" and run.checks:
        _say(f"Stopped after step {len(run.losses)}. To go on: loadstone softprompt resume {shlex.quote(run.name)}")
    if task.state != "done":
        raise SystemExit(130 if task.state == "cancelled" else 1)  # the task has logged why


def _preview(data: Dataset) -> None:
    _say(data.summary, *data.notes)
    for example in data.examples[:_PREVIEWED]:
        parts = [(str(turn.role), turn.content) for turn in example.turns] or [("text", example.text)]
        _say(
            f"  {example.where}", *(f"    {role}: {textwrap.shorten(text, 200) or text[:200]}" for role, text in parts)
        )


def _options(flags: Flags) -> dict[str, object]:
    """`resume` has flags for only some of them."""
    return {option.name: getattr(flags, option.name, None) for option in TRAINING_OPTIONS}


def _own_model(shared: SharedState, flags: Flags) -> str:
    return flags.model or shared.workbench.own_model(shared.soft_prompts.get(flags.name)) or _last_model(shared)


def _last_model(shared: SharedState) -> str:
    usable = [entry.name for entry in shared.catalog.scan() if entry.is_local_and_usable]
    last = shared.models.remembered.last_model
    if last not in usable and len(usable) != 1:
        raise LoadstoneError("Choose a model with --model NAME. `loadstone download` fetches one.")
    return last if last and last in usable else usable[0]


def _say(*lines: str) -> None:
    for line in filter(None, lines):
        print(harmless(line), flush=True)


ACTIONS: dict[str, Callable[[SharedState, Flags], None]] = {
    "train": _train,
    "resume": _resume,
    "list": _list,
    "inspect": _inspect,
    "compare": _compare,
    "move": _move,
    "export": _export,
}
