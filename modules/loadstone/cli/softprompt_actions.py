"""What `loadstone softprompt` does with the library."""

import argparse
import shlex
from collections.abc import Callable
from pathlib import Path

from loadstone.cli.common import shown_task
from loadstone.cli.control_vector import make_control_vector
from loadstone.cli.softprompt_runs import evaluate, last_model, resume, say, train
from loadstone.errors import LoadstoneError
from loadstone.files import read_bytes, write_new
from loadstone.shared import SharedState
from loadstone.softprompts.control_vectors import control_vector_bytes
from loadstone.softprompts.kobold import kobold_bytes
from loadstone.softprompts.mixing import Part
from loadstone.softprompts.peft import peft_files
from loadstone.training.data_files import read_dataset
from loadstone.training.workbench import Comparison

Flags = argparse.Namespace

_BAR = 20


def _steer(shared: SharedState, flags: Flags) -> None:
    make_control_vector(shared, flags.name, flags.model or last_model(shared), flags.toward, flags.away_from)


def _list(shared: SharedState, _: Flags) -> None:
    for entry in (entries := shared.soft_prompts.entries()):
        if (prompt := entry.prompt) is None:
            say(f"{entry.name}: {entry.problem}")
            continue
        facts = [prompt.size]
        if prompt.title and prompt.title != entry.name:
            facts.append(prompt.title)
        if prompt.author:
            facts.append(f"by {prompt.author}")
        if prompt.base_models:
            facts.append(f"for {' or '.join(prompt.base_models)}")
        say(f"{entry.name}: {', '.join(facts)}. {prompt.description}")
    if not entries:
        say(f"There is no soft prompt in {shared.soft_prompts.folder}.")


def _inspect(shared: SharedState, flags: Flags) -> None:
    with shown_task("Inspecting") as task:
        found = shared.workbench.inspect(flags.name, _own_model(shared, flags), task)
    longest = max(vector.norm for vector in found.vectors) or 1
    say(f"A token's norm is about {found.token_norm:.3g}. Each vector's norm, and its nearest tokens by cosine:")
    for number, vector in enumerate(found.vectors, 1):
        nearest = "  ".join(f"{token} {cosine:.2f}" for token, cosine in vector.nearest)
        say(f"{number:4} {'#' * round(_BAR * vector.norm / longest):{_BAR}} {vector.norm:7.3g}  {nearest}")


def _compare(shared: SharedState, flags: Flags) -> None:
    data = read_dataset(flags.data.name, read_bytes(flags.data)) if flags.data else None
    result, part = Comparison(flags.message, flags.seed), Part(flags.name, flags.strength)
    with shown_task("Comparing") as task:
        shared.workbench.compare(part, _own_model(shared, flags), data, result, task)
    if result.question:
        say(f"Without: {result.replies[0]}\nWith:    {result.replies[1]}")
    if losses := result.losses:
        without, with_prompt = losses.without / losses.tokens, losses.with_prompt / losses.tokens
        say(f"Loss on {result.measured_on}: {without:.3f} without, {with_prompt:.3f} with.")
    say(*result.notes)


def _move(shared: SharedState, flags: Flags) -> None:
    with shown_task("Moving") as task:
        move = shared.workbench.move(flags.name, _own_model(shared, flags), flags.to, flags.new_name, task)
    say(f"Saved as {move.name}, by way of {move.shared_tokens:,} shared tokens.", move.outcome)
    say(f"To train it further, add: --model {shlex.quote(flags.to)} --start-from {shlex.quote(move.name)}")


def _rename(shared: SharedState, flags: Flags) -> None:
    say(f"{flags.name} is now called {shared.soft_prompts.rename(flags.name, flags.new_name)}.")


def _export(shared: SharedState, flags: Flags) -> None:
    prompt = shared.soft_prompts.get(flags.name)
    target: Path = flags.peft or flags.kobold or flags.gguf
    files = (
        {target / name: data for name, data in peft_files(prompt).items()}
        if flags.peft
        else {target: control_vector_bytes(prompt) if flags.gguf else kobold_bytes(prompt)}
    )
    try:
        if any(path.exists() for path in files) or not all(write_new(*file) for file in files.items()):
            raise LoadstoneError(f"{target} is in use, and nothing is written over. Choose another name.")
    except OSError as error:
        raise LoadstoneError(f"{target} cannot be written: {error.strerror}. Choose another place.") from None
    say(f"Wrote {target}.")


def _own_model(shared: SharedState, flags: Flags) -> str:
    return flags.model or shared.workbench.own_model(shared.soft_prompts.get(flags.name)) or last_model(shared)


ACTIONS: dict[str, Callable[[SharedState, Flags], None]] = {
    "train": train,
    "resume": resume,
    "evaluate": evaluate,
    "steer": _steer,
    "list": _list,
    "inspect": _inspect,
    "compare": _compare,
    "move": _move,
    "rename": _rename,
    "export": _export,
}
