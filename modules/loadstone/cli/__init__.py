"""The `loadstone` command: one file for each of its commands."""

import argparse
import sys
from collections.abc import Sequence

from loadstone import __version__
from loadstone.cli import bench, calibrate, chat, doctor, download, evaluate, quantize, serve, softprompt
from loadstone.cli.common import add_common_flags, choose_llama_cpp, start_logging
from loadstone.cli.parser import Parser
from loadstone.cli.stored_flags import fill_from_settings
from loadstone.errors import LoadstoneError

_COMMANDS = {"serve": serve, "chat": chat, "download": download, "softprompt": softprompt, "bench": bench}
_COMMANDS |= {"quantize": quantize, "calibrate": calibrate, "eval": evaluate, "doctor": doctor}


def build_parser() -> Parser:
    parser = Parser(prog="loadstone", description="Run language models on your own machine.")
    commands = parser.add_subparsers(required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name,
            description=module.__doc__,
            epilog=f"Commands: {', '.join(_COMMANDS)}. With none, it serves.",
            usage=f"loadstone {module.USAGE}",
        )
        command.add_argument("--version", action="version", version=f"Loadstone {__version__}")
        for innermost in module.add_flags(command):  # the command's own parser, or one for each of its actions
            add_common_flags(innermost)
            innermost.set_defaults(parser=innermost)
        command.set_defaults(run=module.run)
    return parser


def _server_parser() -> Parser:
    serve.add_flags(parser := Parser())
    add_common_flags(parser)
    return parser


def read_flags(arguments: Sequence[str]) -> argparse.Namespace:
    """The command line's flags, over those that the settings file holds."""
    words = list(arguments)
    # The deepspeed launcher puts this before the command. The rank is read from its variables.
    words = words[1:] if words and words[0].startswith("--local_rank=") else words
    if not words or words[0].startswith("-"):
        words.insert(0, "serve")
    flags = build_parser().parse_args(words)
    fill_from_settings(flags, words, vars(flags).pop("parser"), _server_parser())
    return flags


def run(arguments: Sequence[str] | None) -> int:
    try:
        flags = read_flags(sys.argv[1:] if arguments is None else arguments)
        start_logging(flags.verbose)
        choose_llama_cpp(flags)
        flags.run(flags)
    except LoadstoneError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
