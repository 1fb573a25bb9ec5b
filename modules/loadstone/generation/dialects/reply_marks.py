"""The marks that may come next, at each place in a reply."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from loadstone.engine.tokenizers.base import REASONING_BLOCKS
from loadstone.generation.dialects.arguments import end_of_arguments
from loadstone.generation.dialects.dialect import ID, NAME, TAG, CallFormat, Dialect, Literals, Tags
from loadstone.generation.dialects.source import SPACE, Mark, Marks, exact, spaced

# Reasoning that came between other marks is stored between these.
OPENING, CLOSING = "<think>", "</think>"
_WRAPPER = re.compile(rf'\{{[^{{}}]*:\s*"{NAME}"[^{{}}]*$')  # a JSON object that holds the name and the arguments


@dataclass(frozen=True)
class ReplyMarks:
    at_start: Marks
    in_reasoning: dict[str, Marks]  # by the common tag that opened it, or "" for the dialect's own
    between: Marks
    in_answer: Marks
    after_call: Marks


@lru_cache(maxsize=32)
def reply_marks(dialect: Dialect, name_letters: str | None, controls: tuple[str, ...], takes_any: bool) -> ReplyMarks:
    """`name_letters` are the unusual ones in the tools' names. With None, there are no tools."""
    strays = [Mark("control", exact(text)) for text in controls]
    answers = [spaced("answer", text) for text in dialect.answer_openings]
    closings = [spaced("closing", text, may_be_cut=True) for text in dialect.answer_closings]
    reopenings = [spaced("reasoning", text) for text in dialect.reopenings]
    heads = [] if name_letters is None else [*_heads(dialect.calls, name_letters)]
    marker = [spaced("marker", opening_tag(dialect))] if takes_any else []
    parts = [*reopenings, *answers, *(mark for mark, _ in heads), *marker, *closings]
    between = [*parts, *(Mark("noise", exact(text)) for text in controls)]

    def in_reasoning(opening: str) -> Marks:
        own = [dialect.reasoning_closing] if dialect.has_own_tags else []
        ends = [spaced("end", text) for text in (*own, *([REASONING_BLOCKS[opening]] if opening else []))]
        quoted = [] if opening else [Mark("quoted", exact(CLOSING))]
        return Marks([*ends, *quoted, *strays, Mark("space", [r"\s", SPACE, r"\Z"])])

    return ReplyMarks(
        at_start=Marks([*(spaced("reasoning", text) for text in dialect.blocks), *between]),
        in_reasoning={opening: in_reasoning(opening) for opening in ("", *REASONING_BLOCKS)},
        between=Marks(between),
        in_answer=Marks([*(mark for mark, stands_out in heads if stands_out), *marker, *closings, *strays]),
        after_call=Marks([*between, *_after_call(dialect)]),
    )


def _heads(form: CallFormat, name_letters: str) -> Iterator[tuple[Mark, bool]]:
    """Each with whether it can be told from an answer's text. The others count only where a part begins."""
    bracket = form.arguments.brackets[0] if isinstance(form.arguments, Literals) else ""
    for head in form.heads:
        lead = head.partition(NAME)[0].strip()
        stands_out = bool(TAG.search(lead)) or lead.startswith(("<", ">>"))
        yield spaced("call", head + bracket, name_letters), stands_out
        if wrapper := _WRAPPER.search(head):
            before = head[: wrapper.start()]
            for start in ("{",) if before.strip() else ('{"name"', '{"type": "function"'):
                yield spaced("object", before + start, name_letters), stands_out
            if before.rstrip().endswith("[") and stands_out:  # one call may come without its list
                yield spaced("object", before.rstrip()[:-1] + "{", name_letters), stands_out


def _after_call(dialect: Dialect) -> Iterator[Mark]:
    """What is passed over. A model may leave some of it out."""
    form, closing = dialect.calls, dialect.calls.closing
    if isinstance(form.arguments, Tags):
        closing = closing.removeprefix(end_of_arguments(form.arguments, closing))
    turn_ends = (text[tag.start() :] for text in dialect.answer_closings for tag in TAG.finditer(text))
    texts = (closing, form.ending, *turn_ends, *TAG.findall(closing + form.ending), *",;]}", f', "id": "{ID}"')
    yield from (spaced("noise", text, may_be_cut=True) for text in texts if text.strip())
    yield Mark("noise", [r"\s", SPACE, r"\Z"])


def opening_tag(dialect: Dialect) -> str:
    """The tag that opens calls and nothing else."""
    marker = dialect.calls.marker
    return "" if any(marker in text for text in dialect.marks(with_calls=False)) else marker
