"""The flags that every command takes, and the terminal's output."""

import argparse
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path

from loadstone.cli.parser import Parser
from loadstone.errors import LoadstoneError
from loadstone.installed import MIRROR, OWN_LIBRARIES
from loadstone.models.catalog.places import usual_stores
from loadstone.settings import Limits, Settings, home_folder
from loadstone.tasks import Task
from loadstone.units import GIB, MIB

_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")
_UNITS = {"": 1, "kib": 1024, "mib": MIB, "gib": GIB}


def add_common_flags(parser: Parser) -> None:
    add = parser.settable_group("folders and limits")
    add(
        "--model-dir",
        type=absolute_path,
        action="extend",
        nargs="+",
        metavar="DIR",
        help="where models are; several may be given, and downloads go to the first",
    )
    add(
        "--apps-home",
        type=absolute_path,
        metavar="DIR",
        help="look for other apps' models under this home folder alone",
    )
    add("--softprompt-dir", type=absolute_path, metavar="DIR", help="where soft prompts are")
    add("--lora-dir", type=absolute_path, metavar="DIR", help="where LoRA adapters are")
    add("--extension-dir", type=absolute_path, metavar="DIR", help="the folder set aside for extensions")
    add("--data-dir", type=absolute_path, metavar="DIR", help="where chats, options and caches go")
    add("--disk-cache-dir", type=absolute_path, metavar="DIR", help="where offload files go")
    add("--llama-cpp", type=absolute_path, metavar="DIR", help="use llama.cpp's libraries from this folder")
    add("--llama-cpp-mirror", metavar="URL", help="fetch llama.cpp's archives from this address or folder")
    limits = ", ".join(field.name for field in fields(Limits))
    add("--limit", type=_limit, action="append", default=[], metavar="NAME=VALUE", help=f"change a limit: {limits}")
    add("--settings", type=absolute_path, metavar="FILE", help="default: settings.json in the data folder")
    add("--verbose", action="store_true", help="print prompts, and what the workers print")


def common_settings(flags: argparse.Namespace) -> Settings:
    home, apps_home, user_home = home_folder(), flags.apps_home, Path(os.path.expanduser("~"))
    model_dirs = tuple(flags.model_dir or [home / "models"])
    for folder in model_dirs:
        if folder.is_file():
            raise LoadstoneError(f"--model-dir takes a folder, and {folder} is a file. Give the folder that holds it.")
        if flags.model_dir and not folder.exists():
            logging.getLogger(__name__).warning("The model folder %s does not exist yet.", folder)
    return Settings(
        model_dirs=model_dirs,
        softprompt_dir=flags.softprompt_dir or home / "softprompts",
        extension_dir=flags.extension_dir or home / "extensions",
        data_dir=flags.data_dir or home / "data",
        lora_dir=flags.lora_dir or home / "loras",
        limits=Limits(**dict(flags.limit)),
        verbose=flags.verbose,
        disk_cache_dir=flags.disk_cache_dir,
        stores=usual_stores(apps_home, {}, None) if apps_home else usual_stores(user_home, os.environ, Path("/")),
        origins=flags.origins,
    )


def choose_llama_cpp(flags: argparse.Namespace) -> None:
    if flags.llama_cpp and not flags.llama_cpp.is_dir():
        raise LoadstoneError(
            f"--llama-cpp takes the folder that holds llama.cpp's libraries, and {flags.llama_cpp} is none."
        )
    for variable, value in ((OWN_LIBRARIES, flags.llama_cpp), (MIRROR, flags.llama_cpp_mirror)):
        if value:
            os.environ[variable] = str(value)


def start_logging(verbose: bool) -> None:
    log = logging.getLogger("loadstone")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.DEBUG if verbose else logging.INFO)


def harmless(text: str) -> str:
    """Text from files and models must not steer the terminal."""
    shown = _CONTROL.sub(lambda match: "" if match[0] == "\r" else ascii(match[0])[1:-1], text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def follow(task: Task) -> None:
    """Show a task's progress until it ends: in place on a terminal, and now and then in a log."""
    on_terminal, shown, first_title = sys.stderr.isatty(), "", task.title
    while not task.ended.wait(0.25 if on_terminal else 10):
        line = task.detail if task.fraction is None else f"{task.fraction:4.0%}  {task.detail}"
        line = line if task.title == first_title else f"{task.title}: {line.lstrip()}"
        if line != shown:
            # The cursor goes back to the start, so that a line of the log writes over this one.
            print(f"{line:<{len(shown)}}", end="\r" if on_terminal else "\n", file=sys.stderr, flush=True)
            shown = line
    if on_terminal and shown:
        print(" " * len(shown), end="\r", file=sys.stderr, flush=True)


@contextmanager
def shown_task(title: str) -> Iterator[Task]:
    """For work on this thread. The caller reports any error."""
    task = Task(title)
    progress = threading.Thread(target=follow, args=(task,), daemon=True)
    progress.start()
    try:
        yield task
    finally:
        task.ended.set()
        progress.join(1)


def absolute_path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def _limit(text: str) -> tuple[str, int]:
    names = [field.name for field in fields(Limits)]
    match = re.fullmatch(r"(\w+)=(\d+) ?(|kib|mib|gib)", text.strip().lower().replace("-", "_"))
    if match is None or match[1] not in names or not (int(match[2]) or match[1] == "prefix_disk_bytes"):
        raise argparse.ArgumentTypeError(f"write it like request_bytes=64MiB. The names are {', '.join(names)}")
    return match[1], int(match[2]) * _UNITS[match[3]]
