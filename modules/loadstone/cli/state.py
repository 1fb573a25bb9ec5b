"""The state in which a command that neither serves nor chats runs its models, and the flags that govern it."""

import argparse
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from loadstone.cli.common import common_settings
from loadstone.cli.parser import AddFlag
from loadstone.settings import Remote

if TYPE_CHECKING:
    from loadstone.shared import SharedState


def add_permission_flags(add: AddFlag) -> None:
    add("--cpu", action="store_true", help="never use a GPU")
    add("--trust-remote-code", action="store_true", help="let models run their own Python code")


@contextmanager
def command_state(flags: argparse.Namespace, remotes: tuple[Remote, ...] = ()) -> Iterator["SharedState"]:
    from loadstone.shared import SharedState

    settings = replace(common_settings(flags), force_cpu=flags.cpu, trust_remote_code=flags.trust_remote_code)
    with closing(SharedState(replace(settings, remotes=remotes, spare_worker=False))) as shared:
        yield shared
