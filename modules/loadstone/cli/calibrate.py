"""Collect the ranges of a model's activations, keys and values, a layer at a time. An 8-bit cache needs them."""

import argparse

from loadstone.cli.common import absolute_path, shown_task
from loadstone.cli.lab_flags import add_lab_flags, corpus_of
from loadstone.cli.parser import Parser, add_option_flags, given
from loadstone.cli.state import command_state
from loadstone.errors import LoadstoneError
from loadstone.lab.options import CALIBRATING

USAGE = "calibrate MODEL [--output DIR] [options]"


def add_flags(parser: Parser) -> list[Parser]:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--output", type=absolute_path, metavar="DIR", help="a new folder, for a copy of the results")
    add_option_flags(parser.add_argument_group("options").add_argument, CALIBRATING)
    add_lab_flags(parser, "to calibrate on")
    return [parser]


def run(flags: argparse.Namespace) -> None:
    if (output := flags.output) and output.exists() and (output.is_file() or any(output.iterdir())):
        raise LoadstoneError(f"{output} is there already. Give a new or empty folder as --output.")
    with command_state(flags) as shared, shown_task("Calibrating") as task:
        calibrations = shared.lab.calibrations
        result = calibrations.run(flags.model, corpus_of(flags, shared), given(flags, CALIBRATING), task)
        if output:
            calibrations.copy_to(result.model, output)
    where = f"The statistics, the scales and a plot are in {output or calibrations.folder(result.model)}"
    print("\n".join([result.summary, *result.notes, where]))
