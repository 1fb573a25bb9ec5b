"""The flags that choose a model and set up a run, for the commands that serve and chat."""

import argparse
import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loadstone.cli.classic import flags_for_extensions
from loadstone.cli.common import absolute_path, common_settings
from loadstone.cli.parser import Parser, add_option_flags, given
from loadstone.cli.remotes import read_remotes
from loadstone.cli.settings_file import enabled_extensions, read_settings_file, warn_of_unknown
from loadstone.cli.state import add_permission_flags
from loadstone.errors import LoadstoneError
from loadstone.files import lowered
from loadstone.hardware import detect_gpus
from loadstone.install.packages import CONVERTER, LLAMA_CPP
from loadstone.models.loaders.options import ALL_OPTIONS, loader_options, resolve_options
from loadstone.preferences import Preferences
from loadstone.settings import Options, Settings
from loadstone.tasks import Task

if TYPE_CHECKING:
    from loadstone.shared import SharedState

log = logging.getLogger(__name__)

_LOADER_FLAGS = {
    "--bf16": "bf16",
    "--load-in-8bit": "8bit",
    "--load-in-4bit": "4bit",
    "--flexgen": "flexgen",
    "--deepspeed": "deepspeed",
}
_OFFLOADERS = ("flexgen", "deepspeed")


def add_run_flags(parser: Parser) -> None:
    add = parser.settable_group(
        "model", "With --model, these are for that model, and are remembered. Without it, they hold for this run."
    )
    add("--model", metavar="NAME", help="load this at start; default: the last one used")
    add(
        "--loader",
        metavar="NAME",
        action="append",
        default=[],
        help="auto, llama.cpp, fp16, bf16, fp32, 8bit, 4bit, gptq, awq, rwkv, flexgen, deepspeed or remote",
    )
    for flag, loader in _LOADER_FLAGS.items():
        add(flag, dest="loader", action="append_const", const=loader, help=f"--loader {loader}")
    add_option_flags(add, ALL_OPTIONS)
    add("--pre_layer", "--gptq-pre-layer", type=int, metavar="N", help="put only N layers on the GPU")
    add = parser.settable_group("this run")
    add_permission_flags(add)
    add("--rwkv-cuda-on", action="store_true", help="build RWKV's CUDA kernel")
    add("--no-starter", action="store_true", help="download no model when there is none")
    add("--no-install", action="store_true", help="install nothing, in the background or when it is needed")
    add("--no-spare-worker", action="store_true", help="keep no process with PyTorch imported")
    add("--no-read-ahead", action="store_true", help="let the model read a chat only when a message is sent")
    add("--idle-timeout", type=_seconds, metavar="TIME", help="unload a model that is idle for this long, such as 10m")
    add("--nvme-offload-dir", type=absolute_path, metavar="DIR", help="offload to here, for deepspeed")
    add("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # launchers add it
    add(
        "--remote", action="append", default=[], metavar="[NAME=]URL", help="offer an OpenAI-compatible server's models"
    )
    add("--extensions", action="extend", nargs="+", default=[], metavar="NAME", help="enable these, in this order")


def start_work(shared: "SharedState", flags: argparse.Namespace, options: Options) -> Task | None:
    """Installs what is due, and loads the first model, in the background."""
    from loadstone.models.loaders.registry import find_loader

    find_loader(flags.loader or "auto", shared.models.planner.loaders)
    installer = shared.installer
    installer.installs_on_demand = not flags.no_install
    if not flags.no_install:
        installer.start(LLAMA_CPP, CONVERTER)
    if flags.model:
        first: Task | None = shared.load_in_background(flags.model, flags.loader, options)
    else:
        first = shared.load_first_model(fetch_starter=not flags.no_starter)
    if not flags.no_install:
        installer.start_after(first)
    return first


def _seconds(text: str) -> float:
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(|s|m|min|h)", text.strip().lower())):
        raise argparse.ArgumentTypeError("write it like 90s, 10m or 2h. A bare number is seconds, and 0 is never")
    return float(match[1]) * {"m": 60, "h": 3600}.get(match[2][:1], 1)


def _settle_loader(flags: argparse.Namespace) -> None:
    """The last one given stands. Beside a loader that takes a float type, such as --deepspeed, --bf16 is that type."""
    names = [name.strip().lower() for name in flags.loader]
    flags.loader = next((name for name in names if name in _OFFLOADERS), names[-1] if names else None)
    for other in set(names) - {flags.loader} if flags.loader in _OFFLOADERS else ():
        if other not in loader_options("dtype")[0].choices:
            raise LoadstoneError(f"The {flags.loader} loader cannot be combined with {other}. Choose one.")
        flags.dtype = flags.dtype or other
    for name in ("auto_devices", "disk") if flags.loader in _OFFLOADERS else ():
        if getattr(flags, name) == "on":
            log.warning("--%s is not needed: the %s loader does that itself.", name.replace("_", "-"), flags.loader)
            setattr(flags, name, None)
    if flags.nvme_offload_dir and flags.loader != "deepspeed":
        log.warning("--nvme-offload-dir has an effect only on models that are loaded with the deepspeed loader.")


def run_settings(flags: argparse.Namespace) -> tuple[Settings, Options]:
    """The settings of this run, and the loader options for the model that --model names."""
    from loadstone.cli.rank import find_launch
    from loadstone.models.loaders.pytorch import CUSTOM_OPTIONS
    from loadstone.models.loaders.registry import LOADERS, find_loader

    _settle_loader(flags)
    settings = common_settings(flags)
    file, mirrored = vars(flags).pop("settings_file"), vars(flags).pop("mirrored")
    stored = read_settings_file(file, must_exist=bool(flags.settings))
    fixed = enabled_extensions(flags.extensions, stored, file)
    typed = enabled_extensions(flags.extensions, {}, file)
    origins = {f"extensions:{name.lower()}": "--extensions" if name in typed else file.name for name in fixed}
    extensions = tuple(dict.fromkeys((*fixed, *Preferences(settings).saved.extensions)))
    stored = {key: value for key, value in stored.items() if key not in mirrored}  # a key is not for extensions
    warn_of_unknown(stored, extensions, file)
    settings = replace(
        settings,
        extensions=extensions,
        origins={**settings.origins, **origins},
        stored={key: value for key, value in stored.items() if key.lower() not in ("remotes", "mcpservers")},
        mcp_servers=lowered(stored).get("mcpservers") or {},
        flags=flags_for_extensions(flags, settings),
        nvme_offload_dir=flags.nvme_offload_dir,
        launch=find_launch() if flags.loader == "deepspeed" else None,
        remotes=read_remotes(flags.remote, file, must_exist=bool(flags.settings)),
        trust_remote_code=flags.trust_remote_code,
        force_cpu=flags.cpu,
        spare_worker=not flags.no_spare_worker,
        read_ahead=not flags.no_read_ahead,
        idle_seconds=flags.idle_timeout,
        rwkv_cuda_kernel=flags.rwkv_cuda_on,
    )
    chosen = _loader_values(flags)
    lent = {name: _folder_or_name(chosen.pop(name, None), settings) for name in ("tokenizer", "base_model")}
    settings = replace(settings, tokenizer=lent["tokenizer"], base_model=lent["base_model"])
    if (template := chosen.get("chat_template")) and (path := Path(template).expanduser()).is_file():
        chosen["chat_template"] = str(path.absolute())
        settings = replace(settings, chat_template=chosen["chat_template"])
    if flags.model:
        chosen |= {name: value for name, value in lent.items() if value is not None}
    if extensions and flags.loader and all(loader.name != flags.loader for loader in LOADERS):
        declared = CUSTOM_OPTIONS  # `start_work` checks that an extension has added it
    else:
        declared = find_loader(flags.loader or "auto").options
    options = resolve_options(flags.loader or "auto", declared, {}, chosen)
    if flags.model:
        return settings, options
    return replace(settings, default_loader=flags.loader, default_options=options), {}


def _loader_values(flags: argparse.Namespace) -> dict[str, Any]:
    """The loader options that were given, with text-generation-webui's flags translated."""
    chosen = given(flags, ALL_OPTIONS)
    for name in ("threads", "wbits"):
        if chosen.get(name) == 0:  # that app's way to say "not set"
            del chosen[name]
    if flags.pre_layer and (flags.cpu or not detect_gpus()):
        log.warning("--pre_layer has no effect, as no GPU is used.")
    elif flags.pre_layer:
        chosen["gpu_layers"] = flags.pre_layer
    return chosen


def _folder_or_name(text: str | None, settings: Settings) -> str | None:
    """A path on this machine, made absolute, unless the model folders have that name too."""
    if not text or any((root / text).is_dir() for root in settings.model_dirs):
        return text
    path = Path(text).expanduser().absolute()
    return str(path.parent) if path.is_file() else str(path) if path.is_dir() else text
