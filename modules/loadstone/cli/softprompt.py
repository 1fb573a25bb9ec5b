"""Train, evaluate, list, inspect, compare, move, rename and export soft prompts."""

import argparse
from pathlib import Path

from loadstone.cli.parser import AddFlag, Parser, add_option_flags
from loadstone.cli.state import add_permission_flags, command_state
from loadstone.options import options_of
from loadstone.training.options import MACHINE_OPTIONS, TRAINING_OPTIONS, TrainingOptions

USAGE = "softprompt {train,resume,evaluate,steer,list,inspect,compare,move,rename,export} [options]"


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

    purpose = "Train a new one, or a sweep of them. Ctrl+C stops, and keeps the best step."
    train = action("train", purpose, named=False, model="the last one used")
    # It is still needed. But after a flag that takes a list, it is that flag which finds it.
    train.add_argument(
        "name", default="", help="the soft prompt's name, or the start of each in a sweep"
    ).required = False
    source = train.add_argument_group("what to learn")
    data = source.add_mutually_exclusive_group()
    data.add_argument("--data", type=Path, metavar="FILE", help="examples or text; with a system prompt, questions")
    data.add_argument("--example", action="store_true", help="the built-in example: answers in a pirate's voice")
    data.add_argument("--chats", nargs="*", metavar="TITLE", help="these saved chats, or all of them")
    data.add_argument("--document", type=Path, metavar="FILE", help="the facts in this text, PDF or .docx")
    _add_system_prompt(source.add_mutually_exclusive_group().add_argument, "distil this system prompt")
    source.add_argument("--preview", action="store_true", help="show what was read, and train nothing")
    about = (
        "Give several values, as in --vectors 8 16 --seed 0 1, for a sweep: a run for each combination, and a table."
    )
    add_option_flags(train.add_argument_group("options", about).add_argument, TRAINING_OPTIONS, lists=True)

    resume = action("resume", "Go on with a run that was stopped.")
    add_option_flags(resume.add_argument, options_of(TrainingOptions, *MACHINE_OPTIONS))

    purpose = "Compare soft prompts and LoRAs on the same unseen examples."
    evaluate = action("evaluate", purpose, named=False, model="the one that the first was made for")
    evaluate.add_argument("names", nargs="+", metavar="NAME", help="a soft prompt, a LoRA or a pattern: 'pirate-*'")
    evaluate.add_argument("--data", type=Path, metavar="FILE", help="default: what their runs held out")
    _add_system_prompt(
        evaluate.add_argument_group("a baseline").add_mutually_exclusive_group().add_argument,
        "measure this system prompt too",
    )
    evaluate.add_argument("--csv", action="store_true", help="print CSV")
    evaluate.add_argument("--plot", type=Path, metavar="FILE", help="draw the table in this SVG file")

    steer = action("steer", "Make a control vector from two descriptions.", model="the last one used")
    steer.add_argument("--toward", required=True, metavar="TEXT", help='such as "cheerful and excited"')
    steer.add_argument("--away-from", required=True, metavar="TEXT", help='such as "gloomy and tired"')
    action("list", "Show the library.", named=False)
    action("inspect", "Show each vector's norm and nearest tokens.", model="its own")

    compare = action("compare", "Show a reply, and the loss, without it and with it.", model="its own")
    compare.add_argument("--message", default="", metavar="TEXT", help="what to ask")
    compare.add_argument("--data", type=Path, metavar="FILE", help="default: what its training held out")
    compare.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    compare.add_argument(
        "--strength", type=float, default=1.0, metavar="N", help="0 to 2, or from -2 to steer; default: 1"
    )

    move = action("move", "Make a copy for another model, to start a training from.", model="its own")
    move.add_argument("--to", required=True, metavar="NAME", help="the other model")
    move.add_argument("--as", dest="new_name", default="", metavar="NAME", help="the copy's name")

    rename = action("rename", "Give it another name. Chats that use it go on working.")
    rename.add_argument("new_name", help="its new name")

    export = action("export", "Write it in another program's format.").add_mutually_exclusive_group(required=True)
    export.add_argument("--peft", type=Path, metavar="DIR", help="as a PEFT adapter, in this new folder")
    export.add_argument("--kobold", type=Path, metavar="FILE", help="as a KoboldAI zip")
    export.add_argument("--gguf", type=Path, metavar="FILE", help="a control vector, for llama.cpp")
    return parsers


def _add_system_prompt(add: AddFlag, purpose: str) -> None:
    add("--system-prompt", metavar="TEXT", help=purpose)
    add("--system-prompt-file", type=Path, metavar="FILE", help="the same, from a file")


def run(flags: argparse.Namespace) -> None:
    from loadstone.cli.softprompt_actions import ACTIONS

    with command_state(flags) as shared:
        ACTIONS[flags.action](shared, flags)
