"""Make a smaller copy of a model, or a GGUF that other programs can run, in the first model folder."""

import argparse

from loadstone.cli.common import absolute_path, shown_task
from loadstone.cli.lab_flags import add_lab_flags, corpus_of
from loadstone.cli.parser import Parser, add_option_flags, given
from loadstone.cli.state import command_state
from loadstone.files import read_bytes
from loadstone.lab.options import METHODS, QUANTIZING

USAGE = f"quantize MODEL --method {'|'.join(METHODS)} [options]"


def add_flags(parser: Parser) -> list[Parser]:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--method", required=True, type=str.lower, choices=METHODS)
    parser.add_argument("--awq-results", type=absolute_path, metavar="FILE", help="llm-awq's, in the place of a search")
    add_option_flags(parser.add_argument_group("the methods' options").add_argument, QUANTIZING)
    add_lab_flags(parser, "that gptq and awq calibrate on")
    return [parser]


def run(flags: argparse.Namespace) -> None:
    from loadstone.lab.torch_copies import SearchResults

    results = flags.awq_results and SearchResults(flags.awq_results.name, read_bytes(flags.awq_results))
    with command_state(flags) as shared, shown_task("Quantizing") as task:
        corpus, options = corpus_of(flags, shared), given(flags, QUANTIZING)
        copy = shared.lab.quantize(flags.model, flags.method, options, corpus, results, task)
    print("\n".join(copy.summary))
