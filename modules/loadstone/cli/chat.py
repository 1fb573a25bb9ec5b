"""Chat in the terminal. The chats are the same ones as in the browser. Piped input is sent as one message."""

import argparse
import logging
import sys
from typing import Any

from loadstone.cli.common import absolute_path, follow
from loadstone.cli.parser import Parser
from loadstone.cli.run_flags import add_run_flags, run_settings, start_work
from loadstone.errors import LoadstoneError
from loadstone.files import decode_text
from loadstone.imports import quick_imports

USAGE = "chat [--model NAME] [--resume] [options]"


def add_flags(parser: Parser) -> list[Parser]:
    chat = parser.add_argument_group("chat")
    chat.add_argument("--resume", action="store_true", help="carry on the latest chat")
    chat.add_argument("--system", metavar="TEXT", help="the system prompt")
    chat.add_argument("--character", metavar="NAME", help="talk to this character")
    chat.add_argument("--preset", metavar="NAME", help="sample as this preset says")
    chat.add_argument("--soft-prompt", metavar="NAME", help="apply this soft prompt")
    chat.add_argument("--max-tokens", type=int, metavar="N", help="the longest reply")
    chat.add_argument("--seed", type=int, metavar="N", help="default: a random one for each reply")
    chat.add_argument(
        "--attach", type=absolute_path, action="append", default=[], metavar="FILE", help="to the first message"
    )
    add_run_flags(parser)
    return [parser]


def run(flags: argparse.Namespace) -> None:
    with quick_imports():
        from loadstone.cli.terminal import Terminal
        from loadstone.shared import SharedState

    settings, options = run_settings(flags)
    if settings.launch and settings.launch.ranks > 1:
        raise LoadstoneError("A chat in the terminal cannot run under a launcher. Serve the model instead.")
    if not flags.verbose:
        logging.getLogger("loadstone").setLevel(logging.WARNING)
    shared = SharedState(settings)
    try:
        given = {"system_prompt": flags.system, "soft_prompt": flags.soft_prompt, "max_tokens": flags.max_tokens}
        changes: dict[str, Any] = {key: one for key, one in (given | {"seed": flags.seed}).items() if one is not None}
        if flags.preset:
            changes["sampling"] = shared.presets.get(shared.presets.require(flags.preset)).sampling
        if flags.character:
            changes["character"] = shared.characters.require(flags.character)
        if first := start_work(shared, flags, options):
            follow(first)
        if shared.models.current is None:
            raise LoadstoneError("No model is loaded. Name one with --model, or fetch one with `loadstone download`.")
        terminal = Terminal(shared, changes, resume=flags.resume)
        for path in flags.attach:
            terminal.attach(str(path))
        if sys.stdin.isatty():
            terminal.converse()
        else:
            terminal.send(decode_text(sys.stdin.buffer.read(), "The input").strip())
    finally:
        shared.close()
