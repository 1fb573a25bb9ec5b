"""Serve the browser app and the API."""

import argparse
import errno
import logging
import secrets
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from loadstone.api.access import Access
from loadstone.api.auth.password_file import read_users
from loadstone.cli.classic import add_classic_flags, review_classic_flags
from loadstone.cli.common import follow
from loadstone.cli.parser import Parser
from loadstone.cli.run_flags import add_run_flags, run_settings, start_work
from loadstone.errors import LoadstoneError
from loadstone.files import locked, writing_to
from loadstone.imports import quick_imports
from loadstone.models.selection import CURRENT, parse_alias
from loadstone.privacy import make_private

log = logging.getLogger(__name__)

USAGE = "[serve] [--model NAME] [--loader NAME] [options]"


def add_flags(parser: Parser) -> list[Parser]:
    add_run_flags(parser)
    add = parser.settable_group("browser")
    add("--auto-launch", action="store_true", help="open the app in a browser")
    add("--notebook", action="store_true", help="open on the Notebook tab")
    add("--no-ui", "--nowebui", action="store_true", help="serve the API alone, which starts sooner")
    add = parser.settable_group("network")
    add("--listen", action="store_true", help="accept other machines, with a password")
    add("--share", action="store_true", help="make a public link through Gradio, with a password")
    add("--listen-port", type=int, default=7860, metavar="PORT", help="default: 7860")
    add("--api-key", metavar="KEY", help="require this key, for the API and the browser")
    add("--gradio-auth-path", type=Path, metavar="FILE", help="a file of user:password pairs")
    add("--allow-host", action="append", default=[], metavar="NAME", help="accept this Host")
    add("--allow-origin", action="append", default=[], metavar="URL", help="accept this Origin")
    add(
        "--alias",
        action="append",
        default=[],
        metavar="PATTERN=NAME",
        help=f"answer for another model name, such as 'claude-*=NAME' or 'gpt-*={CURRENT}'",
    )
    add_classic_flags(parser)
    return [parser]


def run(flags: argparse.Namespace) -> None:
    with quick_imports():
        from loadstone.api.auth.default_owner import settle_default_owner
        from loadstone.shared import SharedState

    review_classic_flags(flags)
    settings, options = run_settings(flags)
    if settings.launch and settings.launch.rank:
        from loadstone.cli.rank import Rank

        Rank(settings, {**settings.default_options, **options}).serve()
        return
    access, aliases = _access(flags, settings.data_dir), tuple(map(parse_alias, flags.alias))
    with _bind(flags.listen, flags.listen_port) as listener, _sole_server(settings.data_dir):
        access = replace(
            access, default_owner=settle_default_owner(settings.data_dir, access.users, bool(access.api_key))
        )
        if flags.share:
            from loadstone.ui.sharing import open_public_link

            access = replace(access, hosts=(*access.hosts, open_public_link(listener.getsockname()[1])))
        shared = SharedState(replace(settings, serves=True, aliases=aliases))
        try:
            if first := start_work(shared, flags, options):
                threading.Thread(target=follow, args=(first,), daemon=True).start()
            with quick_imports():  # only now, so that the model loads meanwhile
                from loadstone.cli.web import serve_until_stopped
            serve_until_stopped(shared, access, listener, with_ui=not flags.no_ui, open_browser=flags.auto_launch)
        finally:
            shared.close()


@contextmanager
def _sole_server(data_dir: Path) -> Iterator[None]:
    """A second would take the first one's replies for the remains of a crash."""
    refusal = f"Another Loadstone is serving from {data_dir}. Use that one, stop it, or choose another --data-dir."
    make_private(data_dir)
    with ExitStack() as held:
        with writing_to(data_dir, "--data-dir"):
            held.enter_context(locked(data_dir / ".server.lock", refusal=refusal))
        yield


def _access(flags: argparse.Namespace, data_dir: Path) -> Access:
    from loadstone.api.auth.default_owner import recorded_default_owner
    from loadstone.api.auth.user_file import read_user_file

    if flags.api_key is not None and not (flags.api_key.strip() and flags.api_key.isascii()):
        raise LoadstoneError("--api-key must be ASCII text, and not empty.")
    users = read_users(flags.gradio_auth_path) if flags.gradio_auth_path else ()
    key = flags.api_key and flags.api_key.strip()
    added, is_reachable = read_user_file(data_dir).users, flags.listen or flags.share
    # Users that a key's holder has added may have no administrator among them, and the holder's chats are not theirs.
    is_in_hand = users or (any(one.is_admin for one in added.values()) and recorded_default_owner(data_dir))
    if (is_reachable or added) and not key and not is_in_hand:
        key = secrets.token_urlsafe(12)
        why = "Other machines can connect" if is_reachable else "Users have been added, so there is a sign-in"
        log.warning("%s. The password and API key for this run: %s", why, key)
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
