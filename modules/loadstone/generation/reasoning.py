"""A reply's reasoning, which models write between tags before their answer."""

from dataclasses import dataclass

from loadstone.engine.tokenizers.base import REASONING_BLOCKS


@dataclass(frozen=True)
class Parts:
    reasoning: str | None
    answer: str
    is_open: bool = False  # the reasoning has not ended


def split_reasoning(text: str) -> Parts:
    """Only a block at the very start counts: a reply may well be about these tags."""
    start = text.lstrip()
    for opening, closing in REASONING_BLOCKS.items():
        if start.startswith(opening):
            reasoning, closed, answer = start.removeprefix(opening).partition(closing)
            return Parts(reasoning.strip(), answer.lstrip(), not closed)
    return Parts(None, text)


def without_reasoning(text: str) -> str:
    """For later turns. Models are trained on chats from which earlier reasoning has been taken out."""
    return split_reasoning(text).answer


def opened_by(prompt: str) -> str:
    """The end of a prompt, if that opens a block."""
    end = prompt.rstrip()
    return next((prompt[len(end) - len(tag) :] for tag in REASONING_BLOCKS if end.endswith(tag)), "")
