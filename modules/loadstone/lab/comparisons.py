"""Measurements that can be set side by side: the same windows, against the same reference."""

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from loadstone.errors import LoadstoneError
from loadstone.hardware import detect_gpus, system_memory
from loadstone.lab.measurements import CHAT_CONTEXT, Measurement
from loadstone.models.memory.budget import RAM_HEADROOM, gpu_room, parse_size
from loadstone.units import format_bytes, format_number

HEADINGS = ("Model", "Loader", "Perplexity", "KL", "Same top", "Prompt/s", "Reply/s", "Load", "Peak RAM", "GPU", "File")
_UNNOTICED = 0.01  # in nats for each token, which is 1% of perplexity


@dataclass(frozen=True)
class Advice:
    choice: Measurement | None
    text: str


@dataclass(frozen=True)
class Comparison:
    every: tuple[Measurement, ...]  # the oldest first
    reference: str | None

    @property
    def rows(self) -> list[Measurement]:
        """The table's rows: the latest measurement of each model, loader, soft prompt and options."""
        return [*{one.title: one for one in self.every}.values()]

    @property
    def key(self) -> str:
        return hashlib.sha256(ascii((_windows(self.every[0]), self.reference)).encode()).hexdigest()[:12]

    @property
    def caption(self) -> str:
        first = self.every[0]
        text = f"{format_number(first.windows, 'window')} of {first.window:,} tokens of {first.text}"
        if first.skip:
            text += f", skipping {first.skip:,} of each"
        if self.reference:
            text += f", against {self.reference}"
        return text

    @property
    def earlier(self) -> str:
        count = len(self.every) - len(self.rows)
        return f"CSV and JSON also have {format_number(count, 'earlier measurement')} of these." if count else ""

    @property
    def columns(self) -> list[tuple[str, ...]]:
        """The table's columns, each with its heading first. Empty ones are left out."""
        return [column for column in zip(HEADINGS, *map(_cells, self.rows), strict=True) if any(column[1:])]

    def label(self, one: Measurement) -> str:
        """A chart's label for a measurement: just enough to tell it from the others."""
        rows = self.rows
        words = zip(*(_name(row).split("-") for row in rows), strict=False)
        stem = "-".join(same[0] for same in takewhile(lambda column: len({*column}) == 1, words))
        twins = [row for row in rows if row.model == one.model]
        parts = [_name(one).removeprefix(stem).strip("-") or ("original" if self.reference else stem)]
        if any(twin.loader != one.loader for twin in twins):
            parts.append(f"on {one.loader}")
        if any(twin.options != one.options and twin.loader == one.loader for twin in twins):
            parts.append(one.options)
        return " ".join(filter(None, [*parts, one.soft_prompt and f"+ {one.soft_prompt}"]))

    def advice(self, budget: int | None) -> Advice:
        """Which copy to run within `budget` bytes, or else within the memory that is free."""
        rows = [one for one in self.rows if one.chat_bytes and not one.soft_prompt]
        on_gpu = any(one.gpu_bytes for one in rows)
        if len(rows := [one for one in rows if bool(one.gpu_bytes) == on_gpu]) < 2:
            return Advice(None, "")
        if budget is None:
            budget = sum(map(gpu_room, detect_gpus())) if on_gpu else max(0, system_memory()[1] - RAM_HEADROOM)
        memory = f"{format_bytes(budget)} of {'GPU memory' if on_gpu else 'RAM'}"
        if not (fitting := [one for one in rows if one.chat_bytes <= budget]):
            least = min(rows, key=lambda one: one.chat_bytes)
            return Advice(None, f"None of them fits in {memory}. {_name(least)} takes the least, {_memory(least)}.")
        best = min(map(self._loss, fitting))
        near = [one for one in fitting if self._loss(one) <= best + _UNNOTICED]
        choice = max(near, key=lambda one: one.reply_tokens_per_second or 0)
        why = (
            "the fastest of those within 1% of the most accurate that fits"
            if near[1:]
            else "the most accurate that fits"
        )
        how = f"{_name(choice)} on {choice.loader}"
        if choice.options:
            how += f" ({choice.options})"
        return Advice(choice, f"With {memory}, run {how}. It is {why}, and takes {_memory(choice)}.")

    def _loss(self, one: Measurement) -> float:
        return (one.mean_kl or 0) if self.reference else math.log(one.perplexity)


def comparisons(measurements: Sequence[Measurement]) -> list[Comparison]:
    """Group measurements into tables. The table with the newest measurement comes last."""
    referred = {(_windows(one), one.reference) for one in measurements}
    groups: dict[tuple[object, str | None], list[Measurement]] = {}
    for one in measurements:
        own = one.title if (_windows(one), one.title) in referred else None
        key = _windows(one), one.reference or own
        groups[key] = [*groups.pop(key, ()), one]
    return [Comparison(tuple(group), reference) for (_, reference), group in groups.items()]


def parse_budget(name: str, text: str | None) -> int | None:
    """A bare number is GiB, as in a loader's options. One that is more than the machine has may well mean MiB."""
    if not (text := (text or "").strip()):
        return None
    size = parse_size(name, text)
    most = max(system_memory()[0], sum(gpu.total_memory for gpu in detect_gpus()))
    if size > most and text[-1].isdigit():
        raise LoadstoneError(
            f"{name} of {text} would be {text} GiB, and this machine has {format_bytes(most)}. "
            f"Give its unit: {text}MiB or {text}GiB."
        )
    return size


def _windows(one: Measurement) -> tuple[object, ...]:
    return one.text_digest, one.text_tokens, one.window, one.windows, one.skip


def _name(one: Measurement) -> str:
    return re.sub(r"(?i)\.gguf$", "", one.model.rpartition("/")[2])


def _memory(one: Measurement) -> str:
    return f"{format_bytes(one.chat_bytes)} in a chat of up to {CHAT_CONTEXT:,} tokens"


def _cells(one: Measurement) -> tuple[str, ...]:
    folder, _, file = one.model.rpartition("/")
    name = folder if file == f"{folder}.gguf" else one.model
    return (
        f"{name} + {one.soft_prompt}" if one.soft_prompt else name,
        f"{one.loader} {one.options}".strip(),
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
