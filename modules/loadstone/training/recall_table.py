"""A document's result side by side, in the words that the tab and the command share."""

from dataclasses import dataclass
from typing import Self

from loadstone.training.document.recall import ContextResult, Recall
from loadstone.training.runs import Run
from loadstone.units import format_table


@dataclass(frozen=True)
class RecallTable:
    recall: Recall

    headings = ("In the context", "Right", "Tokens", "First token")
    legend = (
        "The model made the questions up, and they were not trained on. A reply is right if it has a key word of the "
        "sentence that answers it. The time is with nothing cached."
    )

    @classmethod
    def of(cls, run: Run | None) -> Self | None:
        """None until a document's run has been examined."""
        return cls(run.recall) if run and run.recall and run.recall.contexts else None

    @property
    def saving(self) -> str:
        own, whole, *_ = self.recall.contexts
        if own.tokens >= whole.tokens:
            return "It saves no context: the whole text is no longer."
        tokens = f"It saves {whole.tokens - own.tokens:,} tokens of context ({1 - own.tokens / whole.tokens:.0%})"
        if whole.problem or whole.seconds - own.seconds < 0.005:
            return f"{tokens}."
        return f"{tokens}, and {whole.seconds - own.seconds:.2f} s before a first reply."

    def cells(self, context: ContextResult) -> list[str]:
        if context.problem:
            return [context.label, "", f"{context.tokens:,}", ""]
        right = f"{sum(context.right)} of {len(context.right)}"
        return [context.label, right, f"{context.tokens:,}", f"{context.seconds:.2f} s"]

    def __str__(self) -> str:
        table = format_table([self.headings, *map(self.cells, self.recall.contexts)], texts=1)
        problems = [f"{one.label}: {one.problem}" for one in self.recall.contexts if one.problem]
        return "\n".join([table, "", *problems, self.saving, self.legend])
