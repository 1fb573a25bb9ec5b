"""Train, list, inspect, compare, move and export soft prompts."""

import argparse
from pathlib import Path

from loadstone.cli.parser import Parser, add_option_flags
from loadstone.cli.state import add_permission_flags, command_state
from loadstone.options import options_of
from loadstone.training.options import MACHINE_OPTIONS, TRAINING_OPTIONS, TrainingOptions

USAGE = "softprompt {train,resume,list,inspect,compare,move,export} [options]"


def add_flags(parser: Parser) -> list[Parser]:
    actions, parsers = parser.add_subparsers(dest="action", required=True, prog="loadstone softprompt"), []

    def action(name: str, purpose: str, *, named: bool = True, model: str = "") -> Parser:
        parsers.append(own := actions.add_parser(name, help=purpose, description=purpose))
        if named:
            own.add_argument("name", help="the soft prompt's name")
        if model:
            own.add_argument("--model", metavar="NAME", help=f"default: {model}")
        add_permission_flags(own.settable_group())
        return own

    train = action("train", "Train a new one. Ctrl+C stops, and keeps the best step.", model="the last one used")
    source = train.add_argument_group("what to learn")
    data = source.add_mutually_exclusive_group()
    data.add_argument("--data", type=Path, metavar="FILE", help="examples or text; with a system prompt, questions")
    data.add_argument("--example", action="store_true", help="the built-in example: answers in a pirate's voice")
    data.add_argument("--chats", nargs="*", metavar="TITLE", help="these saved chats, or all of them")
    system = source.add_mutually_exclusive_group()
    system.add_argument("--system-prompt", metavar="TEXT", help="distil this system prompt")
    system.add_argument("--system-prompt-file", type=Path, metavar="FILE", help="the same, from a file")
    source.add_argument("--preview", action="store_true", help="show what was read, and train nothing")
    add_option_flags(train.add_argument_group("options").add_argument, TRAINING_OPTIONS)

    resume = action("resume", "Go on with a run that was stopped.")
    add_option_flags(resume.add_argument, options_of(TrainingOptions, *MACHINE_OPTIONS))
    action("list", "Show the library.", named=False)
    action("inspect", "Show each vector's norm and nearest tokens.", model="its own")

    compare = action("compare", "Show a reply, and the loss, without it and with it.", model="its own")
    compare.add_argument("--message", default="", metavar="TEXT", help="what to ask")
    compare.add_argument("--data", type=Path, metavar="FILE", help="default: what its training held out")
    compare.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    compare.add_argument("--strength", type=float, default=1.0, metavar="N", help="from 0 to 2; default: 1")

    move = action("move", "Make a copy for another model, to start a training from.", model="its own")
    move.add_argument("--to", required=True, metavar="NAME", help="the other model")
    move.add_argument("--as", dest="new_name", default="", metavar="NAME", help="the copy's name")

    export = action("export", "Write it in another program's format.").add_mutually_exclusive_group(required=True)
    export.add_argument("--peft", type=Path, metavar="DIR", help="as a PEFT adapter, in this new folder")
    export.add_argument("--kobold", type=Path, metavar="FILE", help="as a KoboldAI zip")
    return parsers


def run(flags: argparse.Namespace) -> None:
    from loadstone.cli.softprompt_actions import ACTIONS

    with command_state(flags) as shared:
        ACTIONS[flags.action](shared, flags)
