"""Serve the browser app and the API."""

import argparse
import errno
import logging
import secrets
import socket
import sys
import threading
from dataclasses import replace
from pathlib import Path

from loadstone.api.access import Access, read_users
from loadstone.cli.classic import add_classic_flags, review_classic_flags
from loadstone.cli.common import add_option_flags, common_settings, follow
from loadstone.errors import LoadstoneError
from loadstone.imports import quick_imports
from loadstone.loaders.options import ALL_OPTIONS, resolve_options
from loadstone.settings import Options, Settings

log = logging.getLogger(__name__)

USAGE = "[serve] [--model NAME] [--loader NAME] [options]"


def add_flags(parser: argparse.ArgumentParser) -> list[argparse.ArgumentParser]:
    model = parser.add_argument_group(
        "model", "With --model, these are for that model, and are remembered. Without it, they hold for this run."
    )
    model.add_argument("--model", metavar="NAME", help="load this at start; default: the last one used")
    model.add_argument(
        "--loader", metavar="NAME", help="auto, llama.cpp, fp16, bf16, fp32, 8bit, 4bit, gptq, awq or rwkv"
    )
    for flag, loader in (("--bf16", "bf16"), ("--load-in-8bit", "8bit"), ("--load-in-4bit", "4bit")):
        model.add_argument(flag, dest="loader", action="store_const", const=loader, help=f"--loader {loader}")
    add_option_flags(model, ALL_OPTIONS)
    whole_run = parser.add_argument_group("this run")
    whole_run.add_argument("--cpu", action="store_true", help="never use a GPU")
    whole_run.add_argument("--trust-remote-code", action="store_true", help="let models run their own Python code")
    whole_run.add_argument("--rwkv-cuda-on", action="store_true", help="build RWKV's CUDA kernel")
    whole_run.add_argument("--no-starter", action="store_true", help="download no model when there is none")
    whole_run.add_argument("--no-install", action="store_true", help="install no packages in the background")
    whole_run.add_argument("--auto-launch", action="store_true", help="open the app in a browser")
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
    access = _access(flags)
    settings, options = _settings(flags)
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


def _settings(flags: argparse.Namespace) -> tuple[Settings, Options]:
    from loadstone.loaders.registry import find_loader

    settings = replace(
        common_settings(flags),
        trust_remote_code=flags.trust_remote_code,
        force_cpu=flags.cpu,
        rwkv_cuda_kernel=flags.rwkv_cuda_on,
    )
    given = {option.name: getattr(flags, option.name) for option in ALL_OPTIONS}
    for name in ("threads", "wbits"):  # the classic flags' 0 means "not set"
        given[name] = given[name] or None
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
