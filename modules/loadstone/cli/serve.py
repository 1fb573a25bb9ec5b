"""Serve the browser app and the API."""

import argparse
import errno
import logging
import re
import secrets
import socket
import sys
import threading
from dataclasses import replace
from pathlib import Path

from loadstone.api.access import Access, read_users
from loadstone.catalog.hardware import detect_gpus
from loadstone.cli.classic import add_classic_flags, review_classic_flags
from loadstone.cli.common import absolute_path, add_option_flags, common_settings, follow
from loadstone.cli.remotes import read_remotes
from loadstone.errors import LoadstoneError
from loadstone.imports import quick_imports
from loadstone.loaders.options import ALL_OPTIONS, DTYPE, resolve_options
from loadstone.settings import Options, Settings

log = logging.getLogger(__name__)

USAGE = "[serve] [--model NAME] [--loader NAME] [options]"
_LOADER_FLAGS = {
    "--bf16": "bf16", "--load-in-8bit": "8bit", "--load-in-4bit": "4bit", "--flexgen": "flexgen",
    "--deepspeed": "deepspeed",
}  # fmt: skip
_OFFLOADERS = ("flexgen", "deepspeed")


def add_flags(parser: argparse.ArgumentParser) -> list[argparse.ArgumentParser]:
    model = parser.add_argument_group(
        "model", "With --model, these are for that model, and are remembered. Without it, they hold for this run."
    )
    model.add_argument("--model", metavar="NAME", help="load this at start; default: the last one used")
    model.add_argument(
        "--loader", metavar="NAME", action="append", default=[],
        help="auto, llama.cpp, fp16, bf16, fp32, 8bit, 4bit, gptq, awq, rwkv, flexgen, deepspeed or remote",
    )  # fmt: skip
    for flag, loader in _LOADER_FLAGS.items():
        model.add_argument(flag, dest="loader", action="append_const", const=loader, help=f"--loader {loader}")
    add_option_flags(model, ALL_OPTIONS)
    model.add_argument("--pre_layer", "--gptq-pre-layer", type=int, metavar="N", help="put only N layers on the GPU")
    whole_run = parser.add_argument_group("this run")
    whole_run.add_argument("--cpu", action="store_true", help="never use a GPU")
    whole_run.add_argument("--trust-remote-code", action="store_true", help="let models run their own Python code")
    whole_run.add_argument("--rwkv-cuda-on", action="store_true", help="build RWKV's CUDA kernel")
    whole_run.add_argument("--no-starter", action="store_true", help="download no model when there is none")
    whole_run.add_argument("--no-install", action="store_true", help="install no packages in the background")
    whole_run.add_argument("--no-spare-worker", action="store_true", help="keep no process with PyTorch imported")
    whole_run.add_argument(
        "--idle-timeout", type=_seconds, metavar="TIME", help="unload a model that is idle for this long, such as 10m"
    )
    whole_run.add_argument("--auto-launch", action="store_true", help="open the app in a browser")
    whole_run.add_argument(
        "--nvme-offload-dir", type=absolute_path, metavar="DIR", help="offload to here, for deepspeed"
    )
    whole_run.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # launchers add it
    whole_run.add_argument(
        "--remote", action="append", default=[], metavar="[NAME=]URL", help="offer an OpenAI-compatible server's models"
    )
    whole_run.add_argument(
        "--settings", type=absolute_path, metavar="FILE", help="default: settings.json in the data folder"
    )
    network = parser.add_argument_group("network")
    network.add_argument("--listen", action="store_true", help="accept other machines, with a password")
    network.add_argument("--listen-port", type=int, default=7860, metavar="PORT", help="default: 7860")
    network.add_argument("--api-key", metavar="KEY", help="require this key, for the API and the browser")
    network.add_argument("--gradio-auth-path", type=Path, metavar="FILE", help="a file of user:password pairs")
    network.add_argument("--allow-host", action="append", default=[], metavar="NAME", help="accept this Host")
    network.add_argument("--allow-origin", action="append", default=[], metavar="URL", help="accept this Origin")
    add_classic_flags(parser)
    return [parser]


def run(flags: argparse.Namespace) -> None:
    with quick_imports():
        from loadstone.shared import SharedState

    review_classic_flags(flags)
    _settle_loader(flags)
    settings, options = _settings(flags)
    if settings.launch and settings.launch.rank:
        from loadstone.cli.rank import Rank

        Rank(settings, {**settings.default_options, **options}).serve()
        return
    access = _access(flags)
    with _bind(flags.listen, flags.listen_port) as listener:
        shared = SharedState(settings)
        try:
            shared.chats.store.mark_interrupted()
            if not flags.no_install:
                shared.installer.start()
            first = (
                shared.load_in_background(flags.model, flags.loader, options)
                if flags.model
                else shared.load_first_model(fetch_starter=not flags.no_starter)
            )
            if first:
                threading.Thread(target=follow, args=(first,), daemon=True).start()
            with quick_imports():  # only now, so that the model loads meanwhile
                from loadstone.cli.web import serve_until_stopped
            serve_until_stopped(shared, access, listener, open_browser=flags.auto_launch)
        finally:
            shared.close()


def _seconds(text: str) -> float:
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(|s|m|min|h)", text.strip().lower())):
        raise argparse.ArgumentTypeError("write it like 90s, 10m or 2h. A bare number is seconds, and 0 is never")
    return float(match[1]) * {"m": 60, "h": 3600}.get(match[2][:1], 1)


def _settle_loader(flags: argparse.Namespace) -> None:
    """The last one given stands. Beside a loader that takes a float type, such as --deepspeed, --bf16 is that type."""
    names = [name.strip().lower() for name in flags.loader]
    flags.loader = next((name for name in names if name in _OFFLOADERS), names[-1] if names else None)
    for other in set(names) - {flags.loader} if flags.loader in _OFFLOADERS else ():
        if other not in DTYPE.choices:
            raise LoadstoneError(f"The {flags.loader} loader cannot be combined with {other}. Choose one.")
        flags.dtype = flags.dtype or other
    for name in ("auto_devices", "disk") if flags.loader in _OFFLOADERS else ():
        if getattr(flags, name) == "on":
            log.warning("--%s is not needed: the %s loader does that itself.", name.replace("_", "-"), flags.loader)
            setattr(flags, name, None)
    if flags.nvme_offload_dir and flags.loader != "deepspeed":
        log.warning("--nvme-offload-dir has an effect only on models that are loaded with the deepspeed loader.")


def _settings(flags: argparse.Namespace) -> tuple[Settings, Options]:
    from loadstone.cli.rank import find_launch
    from loadstone.loaders.registry import find_loader

    settings = common_settings(flags)
    file = flags.settings or settings.data_dir / "settings.json"
    settings = replace(
        settings,
        nvme_offload_dir=flags.nvme_offload_dir,
        launch=find_launch() if flags.loader == "deepspeed" else None,
        remotes=read_remotes(flags.remote, file, must_exist=bool(flags.settings)),
        trust_remote_code=flags.trust_remote_code,
        force_cpu=flags.cpu,
        spare_worker=not flags.no_spare_worker,
        idle_seconds=flags.idle_timeout,
        rwkv_cuda_kernel=flags.rwkv_cuda_on,
    )
    given = {option.name: getattr(flags, option.name) for option in ALL_OPTIONS}
    for name in ("threads", "wbits"):  # the classic flags' 0 means "not set"
        given[name] = given[name] or None
    if flags.pre_layer and (flags.cpu or not detect_gpus()):
        log.warning("--pre_layer has no effect, as no GPU is used.")
    elif flags.pre_layer:
        given["gpu_layers"] = flags.pre_layer
    lent = {name: _folder_or_name(given.pop(name), settings) for name in ("tokenizer", "base_model")}
    settings = replace(settings, tokenizer=lent["tokenizer"], base_model=lent["base_model"])
    given |= lent if flags.model else {}
    loader = find_loader(flags.loader or "auto")
    options = resolve_options(loader.name, loader.options, {}, {k: v for k, v in given.items() if v is not None})
    if flags.model:
        return settings, options
    return replace(settings, default_loader=flags.loader, default_options=options), {}


def _folder_or_name(text: str | None, settings: Settings) -> str | None:
    """A path on this machine, made absolute, unless the model folders have that name too."""
    if not text or any((root / text).is_dir() for root in settings.model_dirs):
        return text
    path = Path(text).expanduser().absolute()
    return str(path.parent) if path.is_file() else str(path) if path.is_dir() else text


def _access(flags: argparse.Namespace) -> Access:
    if flags.api_key is not None and not (flags.api_key.strip() and flags.api_key.isascii()):
        raise LoadstoneError("--api-key must be ASCII text, and not empty.")
    users = read_users(flags.gradio_auth_path) if flags.gradio_auth_path else ()
    key = flags.api_key and flags.api_key.strip()
    if flags.listen and not key and not users:
        key = secrets.token_urlsafe(12)
        log.warning("Other machines can connect. The password (with any user name) and API key for this run: %s", key)
    hosts = tuple(host.lower() for host in flags.allow_host)
    origins = tuple(origin.lower().rstrip("/") for origin in flags.allow_origin)
    if bad := [origin for origin in origins if "://" not in origin]:
        raise LoadstoneError(f"--allow-origin takes a whole origin, such as http://localhost:3000, not {bad[0]}.")
    return Access(flags.listen, hosts, origins, key, users)


def _bind(listen: bool, port: int) -> socket.socket:
    """Before anything else starts, so that a port in use costs nothing."""
    # asyncio switches Nagle's delay off only on sockets that name their protocol.
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    if sys.platform != "win32":  # there it would let two servers share the port
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(("0.0.0.0" if listen else "127.0.0.1", port))
    except (OSError, OverflowError) as error:
        listener.close()
        why = "is in use, perhaps by another Loadstone" if getattr(error, "errno", 0) == errno.EADDRINUSE else None
        raise LoadstoneError(
            f"Port {port} {why or f'cannot be used ({error})'}. Choose another --listen-port."
        ) from None
    return listener
