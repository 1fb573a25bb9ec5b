"""Private. The `loadstone` command: one file for each of its commands."""

import argparse
import sys
from collections.abc import Sequence

from loadstone import __version__
from loadstone.cli import bench, calibrate, chat, download, evaluate, quantize, serve, softprompt
from loadstone.cli.common import add_common_flags, start_logging
from loadstone.errors import LoadstoneError

_COMMANDS = {"serve": serve, "chat": chat, "download": download, "softprompt": softprompt, "bench": bench}
_COMMANDS |= {"quantize": quantize, "calibrate": calibrate, "eval": evaluate}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="loadstone", description="Run language models on your own machine.")
    commands = parser.add_subparsers(required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name,
            description=module.__doc__,
            epilog=f"Commands: {', '.join(_COMMANDS)}. With none, it serves.",
            usage=f"loadstone {module.USAGE}",
            allow_abbrev=False,  # an abbreviation would break as soon as a later flag shared it
        )
        command.add_argument("--version", action="version", version=f"Loadstone {__version__}")
        for innermost in module.add_flags(command):  # the command's own parser, or one for each of its actions
            add_common_flags(innermost)
        command.set_defaults(run=module.run)
    return parser


def run(arguments: Sequence[str] | None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    # The deepspeed launcher puts this before the command. The rank is read from its variables.
    words = words[1:] if words and words[0].startswith("--local_rank=") else words
    if not words or words[0].startswith("-"):
        words.insert(0, "serve")
    flags = build_parser().parse_args(words)
    start_logging(flags.verbose)
    try:
        flags.run(flags)
    except LoadstoneError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
