"""text-generation-webui's flags of 2023. None is dropped in silence."""

import argparse
import logging

from loadstone.errors import LoadstoneError

log = logging.getLogger(__name__)

_NOT_NEEDED = {
    "--chat": "the chat is always there",
    "--cai-chat": "the chat is always there",
    "--no-stream": "streaming does not slow a reply down here",
    "--no-cache": "set --context-length to bound the cache's memory",
    "--model_type": "the architecture is read from the model's files",
    "--gptq-model-type": "the architecture is read from the model's files",
}
# Carrying on without these would do something other than what was asked.
_UNSUPPORTED = ("--notebook", "--extensions", "--share")


def add_classic_flags(parser: argparse.ArgumentParser) -> None:
    for flag in (*_NOT_NEEDED, *_UNSUPPORTED):
        parser.add_argument(flag, dest=flag, nargs="*", help=argparse.SUPPRESS)


def review_classic_flags(flags: argparse.Namespace) -> None:
    given = {name for name, value in vars(flags).items() if value is not None}
    if unsupported := [flag for flag in _UNSUPPORTED if flag in given]:
        raise LoadstoneError(f"This version of Loadstone does not support {', '.join(unsupported)}. Leave that out.")
    for flag, why in _NOT_NEEDED.items():
        if flag in given:
            log.warning("%s is not needed: %s.", flag, why)
