"""Measure models on your own text: quality against a reference, speed, memory and size. The results are kept."""

import argparse
import sys
from itertools import product
from typing import TYPE_CHECKING

from loadstone.cli.common import absolute_path, shown_task
from loadstone.cli.lab_flags import add_lab_flags, corpus_of
from loadstone.cli.parser import Parser, add_option_flags, given
from loadstone.cli.state import command_state
from loadstone.errors import LoadstoneError
from loadstone.files import writing_to
from loadstone.lab.options import WINDOWING, parse_loader_options
from loadstone.units import format_table

if TYPE_CHECKING:
    from loadstone.lab.comparisons import Comparison
    from loadstone.lab.measurements import Measurement
    from loadstone.shared import SharedState

USAGE = "eval MODEL... [--reference MODEL] [--text FILE] [options]"


def add_flags(parser: Parser) -> list[Parser]:
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument("--reference", metavar="MODEL", help="what the others are compared with")
    parser.add_argument("--reference-loader", metavar="NAME", help="default: the one that it was last loaded with")
    parser.add_argument("--loader", action="append", metavar="NAME", help="measure each model on this; may be repeated")
    parser.add_argument("--soft-prompt", action="append", metavar="NAME", help="likewise, with this; '' is none")
    parser.add_argument("--options", action="append", metavar="TEXT", help="likewise, such as 'cache_8bit=on'")
    parser.add_argument(
        "--variants",
        nargs="?",
        const="quick",
        choices=("quick", "all"),
        help="make the usual copies of one model, and measure them against it; all adds GPTQ, AWQ and bitsandbytes",
    )
    parser.add_argument("--list", action="store_true", help="measure nothing, and print all that has been measured")
    parser.add_argument(
        "--budget",
        metavar="SIZE",
        help="the memory to recommend a model for, such as 300MiB, or 8 for 8 GiB; default: what is free",
    )
    parser.add_argument("--plot", type=absolute_path, metavar="FILE", help="draw the last table in this SVG file")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print JSON")
    output.add_argument("--csv", action="store_true", help="print CSV")
    add_option_flags(parser.add_argument, WINDOWING)
    add_lab_flags(parser, "to measure on")
    return [parser]


def run(flags: argparse.Namespace) -> None:
    from loadstone.lab.charts import as_file
    from loadstone.lab.comparisons import comparisons, parse_budget
    from loadstone.lab.measurements import as_csv, as_json
    from loadstone.lab.plots import quality_charts

    _check(flags)
    budget = parse_budget("A --budget", flags.budget)
    with command_state(flags) as shared:
        results = shared.lab.evaluation.measurements.all() if flags.list else _measure(flags, shared)
    tables = comparisons(results)
    if flags.json or flags.csv:
        print((as_json if flags.json else as_csv)(results), end="")
    else:
        print("\n\n".join(_table(table, budget) for table in tables) or "Nothing has been measured yet.")
    if flags.plot and tables:
        with writing_to(flags.plot, "--plot"):
            flags.plot.write_bytes(as_file(quality_charts(tables[-1], tables[-1].advice(budget).choice)))


def _check(flags: argparse.Namespace) -> None:
    choices = flags.reference or flags.loader or flags.soft_prompt or flags.options
    texts = flags.text or flags.dataset or flags.chats is not None or given(flags, WINDOWING)
    if (flags.models or choices or texts or flags.variants) if flags.list else not flags.models:
        raise LoadstoneError("Give one model or more to measure; or else --list, with nothing to measure.")
    if flags.variants and (flags.models[1:] or choices):
        raise LoadstoneError("--variants takes one model, and chooses the reference and the loaders itself.")
    if flags.reference_loader and not flags.reference:
        raise LoadstoneError("--reference-loader needs a --reference.")
    if flags.plot and flags.plot.suffix.lower() != ".svg":
        raise LoadstoneError(f"The plot is an SVG file, and {flags.plot.name} is not named like one. End it in .svg.")


def _measure(flags: argparse.Namespace, shared: "SharedState") -> list["Measurement"]:
    from loadstone.lab.evaluation import Subject
    from loadstone.lab.windows import Windowing

    lab, how = shared.lab, Windowing.of(given(flags, WINDOWING))
    corpus, options = corpus_of(flags, shared), [*map(parse_loader_options, flags.options or [""])]
    notes, choices = [*corpus.notes], product(flags.models, flags.loader or [None], flags.soft_prompt or [""], options)
    with shown_task("Measuring") as task:
        if flags.variants:
            results = lab.survey(flags.models[0], corpus, how, flags.variants == "all", task, notes)
        else:
            reference = Subject(flags.reference, flags.reference_loader) if flags.reference else None
            results = lab.measure([Subject(*choice) for choice in choices], reference, corpus, how, task)
    for note in notes:
        print(note, file=sys.stderr)
    return results


def _table(table: "Comparison", budget: int | None) -> str:
    """Perplexities on different windows cannot be compared, so each set of them has a table."""
    rows = format_table(zip(*table.columns, strict=True), texts=2)
    routes = "\n".join(f"{table.label(one)} ({one.device}): {one.route}" for one in table.rows)
    return "\n\n".join(filter(None, [f"{table.caption}.", rows, routes, table.earlier, table.advice(budget).text]))
