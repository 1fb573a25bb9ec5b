"""text-generation-webui's flags of 2023. None is dropped in silence."""

import argparse
import logging
from pathlib import Path

from loadstone.cli.parser import Parser
from loadstone.settings import Settings

log = logging.getLogger(__name__)

_NOT_NEEDED = {
    "--chat": "the chat is always there",
    "--cai-chat": "the chat is always there",
    "--no-stream": "streaming does not slow a reply down here",
    "--no-cache": "set --context-length to bound the cache's memory",
    "--model_type": "the architecture is read from the model's files",
    "--gptq-model-type": "the architecture is read from the model's files",
}


def add_classic_flags(parser: Parser) -> None:
    add = parser.settable_group()
    for flag in _NOT_NEEDED:
        add(flag, dest=flag, nargs="*", help=argparse.SUPPRESS)


def flags_for_extensions(flags: argparse.Namespace, settings: Settings) -> dict[str, object]:
    """The flags as text-generation-webui's `shared.args` has them, but for the API key: a script may print them."""
    values = {
        name.strip("-").replace("-", "_"): value is not None if name.startswith("-") else value
        for name, value in vars(flags).items()
        if name not in ("run", "api_key", "origins")
    }
    values |= {"model_dir": settings.model_dirs[0], "lora_dir": settings.lora_dir}
    values = {name: str(value) if isinstance(value, Path) else value for name, value in values.items()}
    return values | {"chat": not values.get("notebook"), "multi_user": False}


def review_classic_flags(flags: argparse.Namespace) -> None:
    given = {name for name, value in vars(flags).items() if value is not None}
    for flag, why in _NOT_NEEDED.items():
        if flag in given:
            log.warning("%s is not needed: %s.", flag, why)
