"""Measure models on your own text: quality against a reference, speed, memory and size. The results are kept."""

import argparse
import json
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from itertools import product
from typing import TYPE_CHECKING

from loadstone.cli.common import absolute_path, common_settings, shown_task
from loadstone.errors import BadFileError, LoadstoneError
from loadstone.files import read_text
from loadstone.units import format_bytes, format_number

if TYPE_CHECKING:
    from loadstone.lab.measurements import Measurement

USAGE = "eval MODEL... --text FILE [--reference MODEL] [options]"
_HEADINGS = (
    "Model",
    "Loader",
    "Perplexity",
    "KL",
    "Same top",
    "Prompt/s",
    "Reply/s",
    "Load",
    "Peak RAM",
    "GPU",
    "File",
)


def add_flags(parser: argparse.ArgumentParser) -> list[argparse.ArgumentParser]:
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument("--text", type=absolute_path, metavar="FILE", help="plain text, like what you will use it on")
    parser.add_argument("--reference", metavar="MODEL", help="what the others are compared with")
    parser.add_argument("--reference-loader", metavar="NAME", help="default: the one that it was last loaded with")
    parser.add_argument("--loader", action="append", metavar="NAME", help="measure each model on this; may be repeated")
    parser.add_argument("--soft-prompt", action="append", metavar="NAME", help="likewise, with this; '' is none")
    parser.add_argument("--window", type=int, default=512, metavar="N", help="tokens in a window; default: 512")
    parser.add_argument("--windows", type=int, default=8, metavar="N", help="the most to score; default: 8")
    parser.add_argument("--skip", type=int, default=0, metavar="N", help="leave each window's first N predictions out")
    parser.add_argument("--list", action="store_true", help="measure nothing, and print all that has been measured")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print JSON")
    output.add_argument("--csv", action="store_true", help="print CSV")
    parser.add_argument("--cpu", action="store_true", help="never use a GPU")
    parser.add_argument("--trust-remote-code", action="store_true", help="let models run their own Python code")
    return [parser]


def run(flags: argparse.Namespace) -> None:
    from loadstone.lab.evaluation import Subject, Text
    from loadstone.lab.measurements import as_csv
    from loadstone.lab.windows import Windowing
    from loadstone.shared import SharedState

    if (flags.models or flags.text or flags.reference) if flags.list else not (flags.models and flags.text):
        raise LoadstoneError("Give one model or more and a --text; or else --list alone.")
    if flags.reference_loader and not flags.reference:
        raise LoadstoneError("--reference-loader needs a --reference.")
    chosen = {"force_cpu": flags.cpu, "trust_remote_code": flags.trust_remote_code}
    with closing(SharedState(replace(common_settings(flags), spare_worker=False, **chosen))) as shared:
        if flags.list:
            results = shared.evaluation.measurements.all()
        else:
            text = Text(flags.text.name, read_text(flags.text), Windowing(flags.window, flags.windows, flags.skip))
            if "\0" in text.content or text.content.startswith("%PDF-"):
                raise BadFileError(f"{text.name} is not a text file. Save it as plain text, in UTF-8.")
            subjects = [
                Subject(*one) for one in product(flags.models, flags.loader or [None], flags.soft_prompt or [""])
            ]
            reference = Subject(flags.reference, flags.reference_loader) if flags.reference else None
            with shown_task("Measuring") as task:
                results = list(shared.evaluation.run(subjects, reference, text, task))
    if flags.json:
        print(json.dumps([asdict(one) for one in results], indent=2))
    else:
        print(as_csv(results) if flags.csv else _tables(results), end="")


def _tables(results: Sequence["Measurement"]) -> str:
    """One for each set of windows, as perplexities on different ones cannot be compared."""
    groups: dict[tuple[object, ...], list[Measurement]] = {}
    for one in results:
        groups.setdefault((one.text_digest, one.text_tokens, one.window, one.windows, one.skip), []).append(one)
    return "\n".join(map(_table, groups.values())) or "Nothing has been measured yet.\n"


def _table(group: Sequence["Measurement"]) -> str:
    first, references = group[0], dict.fromkeys(one.reference for one in group if one.reference)
    windows = f"{format_number(first.windows, 'window')} of {first.window:,}"
    title = f"{first.text}: {windows}, of its {first.text_tokens:,} tokens"
    title += f", skipping {first.skip:,} of each" * bool(first.skip) + "."
    title += f" The reference: {'; '.join(references)}." * bool(references)
    columns = [column for column in zip(_HEADINGS, *map(_cells, group), strict=True) if any(column[1:])]
    padded = [
        [(cell.ljust if at < 2 else cell.rjust)(max(map(len, column))) for cell in column]
        for at, column in enumerate(columns)
    ]
    routes = dict.fromkeys(f"{_short(one.model)} on {one.loader} ({one.device}): {one.route}" for one in group)
    return "\n".join([title, "", *("  ".join(row) for row in zip(*padded, strict=True)), "", *routes, ""])


def _short(name: str) -> str:
    """A folder stands for the one file in it."""
    folder, _, file = name.rpartition("/")
    return folder if file == f"{folder}.gguf" else name


def _cells(one: "Measurement") -> tuple[str, ...]:
    return (
        _short(one.model) + f" + {one.soft_prompt}" * bool(one.soft_prompt),
        one.loader,
        f"{one.perplexity:,.2f} ± {one.perplexity_error:,.2f}",
        "" if one.mean_kl is None else f"{one.mean_kl:.4f}",
        "" if one.top_agreement is None else f"{one.top_agreement:.1%}",
        f"{one.prompt_tokens_per_second:,.0f}",
        f"{one.reply_tokens_per_second:,.1f}" if one.reply_tokens_per_second else "",
        f"{one.load_seconds:.1f} s",
        format_bytes(one.peak_ram_bytes),
        format_bytes(one.gpu_bytes) if one.gpu_bytes else "",
        format_bytes(one.file_bytes),
    )
