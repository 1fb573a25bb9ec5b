"""Make a smaller copy of a model, or a GGUF that other programs can run, in the first model folder."""

import argparse
from contextlib import closing
from dataclasses import replace

from loadstone.cli.common import common_settings, shown_task
from loadstone.errors import LoadstoneError
from loadstone.units import format_bytes, format_seconds

USAGE = "quantize MODEL --method gguf [--type TYPE]"


def add_flags(parser: argparse.ArgumentParser) -> list[argparse.ArgumentParser]:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--method", required=True, type=str.lower, choices=["gguf"])
    parser.add_argument(
        "--type", metavar="TYPE",
        help="from Q8_0 down to Q2_K, or keep for the weights as they are; default: Q4_K_M, or keep for GPTQ and AWQ",
    )  # fmt: skip
    return [parser]


def run(flags: argparse.Namespace) -> None:
    from loadstone.lab.quantizing import GGUF_TYPES, quantize_to_gguf
    from loadstone.shared import SharedState

    kind = next((name for name in GGUF_TYPES if name.lower() == (flags.type or "").strip().lower()), None)
    if flags.type is not None and kind is None:
        raise LoadstoneError(f"There is no type named '{flags.type}'. Choose from {', '.join(GGUF_TYPES)}.")
    with (
        closing(SharedState(replace(common_settings(flags), spare_worker=False))) as shared,
        shown_task("Quantizing") as task,
    ):
        made = quantize_to_gguf(shared.models, flags.model, kind, task)
    how = f"was made in {format_seconds(made.record['seconds'])}" if made.is_new else "had been made already"
    print("\n".join([f"{made.entry.name} ({format_bytes(made.entry.size)}) {how}.", *made.record.get("notes", ())]))
