"""The table that an evaluation makes, as text and as CSV."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from loadstone.formats.spreadsheet import csv_text
from loadstone.training.options import TRAINING_OPTIONS
from loadstone.units import format_bytes, format_names, format_number, format_table

KINDS = {"shallow": "Shallow", "deep": "Deep", "lora": "LoRA", "vector": "Vector", "baseline": "Baseline"}
LEGEND = "The loss is in nats a token, and lower is better. The change is from Nothing, with its standard error."
_CSV_FIELDS = ("name", "kind", "context_tokens", "bytes", "loss", "change", "standard_error", "training_seconds")


@dataclass(frozen=True)
class Score:
    """One row. It has no loss if it could not be tried, and then `problem` says why."""

    name: str
    kind: str
    context_tokens: int
    loss: float | None = None
    change: float | None = None  # from the loss with nothing
    standard_error: float | None = None  # of the change, from one example to the next
    right_answers: int | None = None  # to a document's held-out questions
    bytes: int | None = None
    training_seconds: float | None = None
    options: Mapping[str, object] = field(default_factory=dict)  # of its run
    may_have_seen_data: bool = False  # what it was trained on is not known
    problem: str = ""


@dataclass(frozen=True)
class Scoreboard:
    model: str
    data: str  # in words, with the number of examples
    tokens: int  # that the loss is on
    rows: tuple[Score, ...]  # the baselines, with Nothing first, and then the rest from the best down
    notes: tuple[str, ...]
    questions: int = 0  # that `right_answers` are out of

    @property
    def headings(self) -> list[str]:
        return ["Name", "Kind", "Context", "Size", "Loss", "Change", *(["Right"] if self.questions else [])]

    def cells(self, row: Score) -> list[str]:
        change = "" if row.change is None else f"{row.change:+.3f}"
        cells = [
            row.name,
            KINDS[row.kind],
            f"{row.context_tokens:,}",
            "" if row.bytes is None else format_bytes(row.bytes),
            "" if row.loss is None else f"{row.loss:.3f}",
            change if row.standard_error is None else f"{change} ± {row.standard_error:.3f}",
            "" if row.right_answers is None else f"{row.right_answers} of {self.questions}",
        ]
        return cells[: len(self.headings)]

    @property
    def caption(self) -> str:
        return f"{self.model}, on {self.data} ({format_number(self.tokens, 'token')})."

    def lacking(self, runs: Sequence[str]) -> Self:
        """With a note of the runs that should have been in it."""
        notes = [f"These runs did not end well, and are left out: {format_names(runs)}."] if runs else []
        return replace(self, notes=(*notes, *self.notes))

    def as_csv(self) -> str:
        options = [one.name for one in TRAINING_OPTIONS if any(one.name in row.options for row in self.rows)]
        options = [name for name in options if name not in _CSV_FIELDS]
        fields = (*_CSV_FIELDS, "right_answers", "may_have_seen_data", "problem")
        table: list[Sequence[object]] = [(*fields, "model", "data", *options)]
        for row in self.rows:
            table.append(
                [*(getattr(row, one) for one in fields), self.model, self.data, *map(row.options.get, options)]
            )
        return csv_text(table)

    def __str__(self) -> str:
        table = format_table([self.headings, *map(self.cells, self.rows)], texts=2)
        problems = [f"{row.name}: {row.problem}" for row in self.rows if row.problem]
        return "\n".join([self.caption, "", table, "", LEGEND, *problems, *self.notes])


def paired_change(losses: Sequence[float], plain: Sequence[float], tokens: Sequence[int]) -> tuple[float, float | None]:
    """The change in the loss of a token, and its standard error, from each example's summed loss both ways.

    The tokens of one example are not independent, so it is the examples that count as the sample.
    """
    changes, count = [own - other for own, other in zip(losses, plain, strict=True)], len(tokens)
    mean = sum(changes) / sum(tokens)
    if count < 2:
        return mean, None
    squares = sum((change - mean * length) ** 2 for change, length in zip(changes, tokens, strict=True))
    return mean, math.sqrt(squares * count / (count - 1)) / sum(tokens)
