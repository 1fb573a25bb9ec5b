"""Measure how fast a model is on this machine. Nothing is remembered, so options can be tried freely."""

import argparse
import json
import statistics
import time
from dataclasses import asdict
from typing import Any

from loadstone.cli.common import shown_task
from loadstone.cli.parser import Parser, add_option_flags, given
from loadstone.cli.state import add_permission_flags, command_state
from loadstone.errors import LoadstoneError
from loadstone.models.loaders.options import ALL_OPTIONS
from loadstone.tasks import Task
from loadstone.units import format_bytes

USAGE = "bench [--model NAME] [--loader NAME] [options]"
_USUAL_PROMPT = 512


def add_flags(parser: Parser) -> list[Parser]:
    parser.add_argument("--model", metavar="NAME", help="default: the last one used")
    parser.add_argument("--loader", metavar="NAME", help="default: the one that it was last loaded with")
    parser.add_argument("--prompt-tokens", type=_count, metavar="N", help="default: 512, or half of a short context")
    parser.add_argument("--reply-tokens", type=_count, default=64, metavar="N", help="default: 64")
    parser.add_argument("--streams", type=_count, default=8, metavar="N", help="replies at once; default: 8")
    parser.add_argument("--rounds", type=_count, default=3, metavar="N", help="default: 3")
    parser.add_argument("--json", action="store_true", help="print every round's figures as JSON")
    add_permission_flags(parser.settable_group())
    add_option_flags(parser.add_argument_group("the loader's options").add_argument, ALL_OPTIONS)
    return [parser]


def run(flags: argparse.Namespace) -> None:
    with shown_task("Measuring") as task:
        results = _measure(flags, task)
    print(json.dumps(results, indent=2) if flags.json else _table(results))


def _measure(flags: argparse.Namespace, task: Task) -> dict[str, Any]:
    from loadstone.bench import Bench, Sizes
    from loadstone.cli.remotes import read_remotes
    from loadstone.hardware import peak_memory

    with command_state(flags, read_remotes([], flags.settings_file, must_exist=False)) as shared:
        if not (name := flags.model or shared.models.remembered.last_model):
            raise LoadstoneError("No model has been used yet. Name one with --model.")
        load_plan = shared.models.prepare(name, flags.loader, given(flags, ALL_OPTIONS), task)
        started = time.perf_counter()
        with shared.models.trial(load_plan, task) as model:
            load_seconds, context = time.perf_counter() - started, model.runtime.context_length
            sizes = Sizes(flags.prompt_tokens or min(_USUAL_PROMPT, context // 2), flags.reply_tokens, flags.streams)
            bench = Bench(model, shared.prompter, sizes, task)
            rounds = [bench.round(f"Round {number + 1} of {flags.rounds}") for number in range(flags.rounds)]
            return {
                "model": model.name,
                "route": load_plan.summary,
                "device": model.runtime.device,
                "notes": model.notes,
                **asdict(sizes),
                "load_seconds": load_seconds,
                "peak_memory": sum(map(peak_memory, model.pids)),
                "rounds": [asdict(one) for one in rounds],
            }


def _table(results: dict[str, Any]) -> str:
    def spread(key: str, unit: str, digits: int) -> str:
        values = [one[key] for one in results["rounds"] if one[key] is not None]
        if not values:
            return "not measured"
        extent = f"  ({min(values):.{digits}f} to {max(values):.{digits}f})" if values[1:] else ""
        return f"{statistics.median(values):.{digits}f} {unit}{extent}"

    rows = {
        "Reply": spread("reply_tokens_per_second", "tokens/s", 1),
        "Reply that quotes its prompt": spread("quoting_tokens_per_second", "tokens/s", 1),
        f"{results['streams']} replies at once, summed": spread("streams_tokens_per_second", "tokens/s", 1),
        f"Reading {results['prompt_tokens']:,} tokens": spread("prompt_tokens_per_second", "tokens/s", 0),
        "First token after them": spread("cold_seconds", "s", 3),
        "First token of the next turn": spread("next_turn_seconds", "s", 3),
        "Load": f"{results['load_seconds']:.2f} s",
        "Peak RAM": format_bytes(results["peak_memory"]) if results["peak_memory"] else "not measured",
    }
    head = [f"{results['model']}: {results['route']}, on {results['device']}.", *results["notes"], ""]
    return "\n".join([*head, *(f"{label:32}{figure}" for label, figure in rows.items())])


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 2**24:
        raise argparse.ArgumentTypeError("give a whole number, from 1 up")
    return int(text)
