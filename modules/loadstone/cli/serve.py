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
from loadstone.cli.common import common_settings, follow
from loadstone.errors import LoadstoneError
from loadstone.imports import quick_imports
from loadstone.loaders.options import ALL_OPTIONS, TOKENIZER, resolve_options
from loadstone.settings import Options, Settings

log = logging.getLogger(__name__)

USAGE = "[serve] [--model NAME] [--loader NAME] [options]"


def add_flags(parser: argparse.ArgumentParser) -> None:
    model = parser.add_argument_group(
        "model", "With --model, these are for that model, and are remembered. Without it, they hold for this run."
    )
    model.add_argument("--model", metavar="NAME", help="load this at start; default: the last one used")
    model.add_argument("--loader", metavar="NAME", help="auto, llama.cpp, fp16, bf16 or fp32")
    model.add_argument("--bf16", dest="loader", action="store_const", const="bf16", help="the same as --loader bf16")
    for option in ALL_OPTIONS:
        model.add_argument(
            "--" + option.name.replace("_", "-"),
            type=int if option.bounds else str,
            choices=option.choices or None,
            metavar="N" if option.bounds else None if option.choices else "FOLDER",
            help="a folder or repository to take the tokenizer from" if option == TOKENIZER else option.help,
        )
    whole_run = parser.add_argument_group("this run")
    whole_run.add_argument("--cpu", action="store_true", help="never use a GPU")
    whole_run.add_argument("--trust-remote-code", action="store_true", help="let models run their own Python code")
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


def run(flags: argparse.Namespace) -> None:
    with quick_imports():
        from loadstone.shared import SharedState

    review_classic_flags(flags)
    access = _access(flags)
    settings, options = _settings(flags)
    with _bind(flags.listen, flags.listen_port) as listener:
        shared = SharedState(settings)
        try:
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

    settings = replace(common_settings(flags), trust_remote_code=flags.trust_remote_code, force_cpu=flags.cpu)
    given = {option.name: getattr(flags, option.name) for option in ALL_OPTIONS}
    given["threads"] = given["threads"] or None  # the classic flag's 0 means "choose"
    if name := given.pop(TOKENIZER.name):
        settings = replace(settings, tokenizer=_tokenizer_folder(name, settings))
        if flags.model:
            given[TOKENIZER.name] = str(settings.tokenizer)
    loader = find_loader(flags.loader or "auto")
    options = resolve_options(loader.name, loader.options, {}, {k: v for k, v in given.items() if v is not None})
    if flags.model:
        return settings, options
    return replace(settings, default_loader=flags.loader, default_options=options), {}


def _tokenizer_folder(name: str, settings: Settings) -> Path:
    from loadstone.catalog.download import download_files
    from loadstone.catalog.folders import has_tokenizer
    from loadstone.catalog.hub import DownloadError, look_up, repository_name
    from loadstone.catalog.scan import Catalog

    path = Path(name).expanduser().absolute()
    if folder := Catalog(settings.model_dirs).folder(name) or (path.parent if path.is_file() else None):
        return folder
    if path.is_dir():
        return path
    try:
        folder = settings.data_dir / "tokenizers" / repository_name(name)
        if not has_tokenizer(folder):
            repository = look_up(name)
            # A tokenizer file marks the folder as whole, so those come last.
            files = sorted(repository.small_files(), key=lambda f: (f.name == "vocab.json", f.name == "tokenizer.json"))
            download_files(repository, files, folder, None, lambda *_: None)
    except DownloadError as error:
        raise LoadstoneError(
            f"--tokenizer takes a folder or a repository, and there is no folder {path}. {error}"
        ) from None
    return folder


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
